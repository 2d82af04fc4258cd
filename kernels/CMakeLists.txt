baton_library(baton_kernels PCH base DEPS ${CMAKE_DL_LIBS})

add_subdirectory(formats)
add_subdirectory(cpu)
if(BATON_CUDA)
  add_subdirectory(cuda)
endif()
