# The CUDA back end's host code, which needs no GPU.
if(BATON_CUDA)
  baton_test(cuda_host_test DEPS baton_cuda_plans)
endif()
