baton_library(baton_bench PCH grpc DEPS baton_grpc baton_proto_grpc)
