baton_library(baton_grpc PCH grpc
  DEPS baton_engine baton_log baton_router baton_security baton_proto_grpc gRPC::grpc++_reflection)
