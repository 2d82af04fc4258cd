# A library, and so optimised unlike the tests: the references do as much arithmetic as the kernels.
baton_library(baton_kernel_support PCH base DEPS baton_formats baton_kernels)
