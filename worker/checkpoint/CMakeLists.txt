baton_library(baton_checkpoint PCH messages DEPS baton_kernels baton_proto)
