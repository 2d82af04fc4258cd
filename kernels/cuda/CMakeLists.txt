# Machine code for Ampere, Ada and Hopper, and PTX for the driver to compile on anything newer.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
# Otherwise the libraries of another toolkit on the system would win over the compiler's own.
list(PREPEND CMAKE_LIBRARY_PATH
  ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib64 ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib)
find_package(CUDAToolkit 12.9 REQUIRED)

baton_sources(host_sources attention gemm latent moe quantized quantizer)
file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS *.cu)
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS *_sm90.cu)
list(REMOVE_ITEM portable_sources ${hopper_sources})

add_library(baton_cuda_sm90 OBJECT ${hopper_sources})
set_target_properties(baton_cuda_sm90 PROPERTIES
  CUDA_ARCHITECTURES 90a-real POSITION_INDEPENDENT_CODE ON)

# Apart, so that a test can link it.
set(plan_source ${CMAKE_CURRENT_SOURCE_DIR}/quantized/gemm_plan.cc)
list(REMOVE_ITEM host_sources ${plan_source})
add_library(baton_cuda_plans STATIC ${plan_source})
target_link_libraries(baton_cuda_plans PUBLIC baton_base CUDA::toolkit)

add_library(baton_cuda MODULE ${host_sources} ${portable_sources})
target_link_libraries(baton_cuda PRIVATE
  baton_cuda_plans baton_cuda_sm90 baton_formats CUDA::cublasLt CUDA::cudart_static)
# Where NCCL is looked for at run time.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH compiler_folder)
set_property(TARGET baton_cuda APPEND PROPERTY BUILD_RPATH ${compiler_folder}/../lib)

foreach(target baton_cuda baton_cuda_sm90)
  target_link_libraries(${target} PRIVATE baton_base)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Werror=all-warnings>")
endforeach()
