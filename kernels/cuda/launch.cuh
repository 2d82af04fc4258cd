// Launching a kernel, and choosing its instantiation from run-time values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/cuda/stream.h"
#include "kernels/tensor.h"

namespace baton::cuda {

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int carveout = 0;      // 0 is the stream's.
  int cluster_size = 1;  // Along the grid's first dimension; only on Hopper and later.
};

// `kernel` must call WaitForEarlierKernels; see device/dependency.cuh.
template <typename... Params, typename... Args>
void Launch(const Stream& stream, void (*kernel)(Params...), LaunchShape shape, Args... args) {
  if (shape.shared_bytes > 0) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.shared_bytes),
          "reserving shared memory");
  }
  cudaLaunchAttribute attributes[3] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  attributes[1].val.sharedMemCarveout = shape.carveout == 0 ? stream.carveout : shape.carveout;
  attributes[2].id = cudaLaunchAttributeClusterDimension;
  attributes[2].val.clusterDim = {static_cast<unsigned>(shape.cluster_size), 1, 1};
  const unsigned num_attributes = shape.cluster_size > 1 ? 3 : 2;
  const cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = stream.handle,
                                     .attrs = attributes,
                                     .numAttrs = stream.overlap_launches ? num_attributes : 0};
  Check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

// Calls `body` with a value of the 16-bit type `dtype`.
template <typename Body>
void WithElementType(DType dtype, Body body) {
  if (dtype == DType::kBF16) {
    body(__nv_bfloat16{});
  } else {
    body(__half{});
  }
}

// Calls `body` with a value of the 16-bit type and the head size as an integral constant.
template <typename Body>
void WithHeadType(DType dtype, int head_dim, Body body) {
  WithElementType(dtype, [&](auto element) {
    if (head_dim == 64) {
      body(element, std::integral_constant<int, 64>{});
    } else if (head_dim == 128) {
      body(element, std::integral_constant<int, 128>{});
    } else {
      body(element, std::integral_constant<int, 256>{});
    }
  });
}

}  // namespace baton::cuda
