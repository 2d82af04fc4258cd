baton_test(kernels_test DEPS baton_kernel_support baton_kernels_cpu)
if(TARGET baton_cuda)
  add_dependencies(kernels_test baton_cuda)
endif()
