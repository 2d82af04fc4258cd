baton_library(baton_op_bench PCH base DEPS baton_kernels_cpu)
