baton_test(proto_test DEPS baton_proto)
