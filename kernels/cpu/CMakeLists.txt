baton_library(baton_kernels_cpu DEPS baton_kernels hwy::hwy)
