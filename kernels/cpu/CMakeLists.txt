baton_library(baton_kernels_cpu DEPS baton_formats baton_kernels hwy::hwy)
# Only explicit multiply-adds are fused, so that every shape of a kernel rounds alike.
target_compile_options(baton_kernels_cpu PRIVATE -ffp-contract=off)
