baton_test(grpc_test DEPS baton_grpc)
