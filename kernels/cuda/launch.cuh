// Launching a kernel, and choosing its instantiation from run-time values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/cuda/stream.h"
#include "kernels/tensor.h"

namespace baton::cuda {

// The percentage of an SM's on-chip memory that is shared memory; the rest is L1. Kernels overlap
// on an SM only if they agree on it, so all those of a small step use the first value. It holds one
// attention block, and leaves the L1 that the skinny GEMM needs for its loads in flight.
inline constexpr int kCommonCarveout = 30;
inline constexpr int kLargestCarveout = 100;

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int carveout = kCommonCarveout;
};

// `kernel` must call WaitForEarlierKernels; see device/dependency.cuh.
template <typename... Params, typename... Args>
void Launch(const Stream& stream, void (*kernel)(Params...), LaunchShape shape, Args... args) {
  if (shape.shared_bytes > 0) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.shared_bytes),
          "reserving shared memory");
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  attributes[1].val.sharedMemCarveout = shape.carveout;
  const cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = stream.handle,
                                     .attrs = attributes,
                                     .numAttrs = stream.overlap_launches ? 2U : 0U};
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
