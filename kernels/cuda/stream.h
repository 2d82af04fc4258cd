// What every launcher needs to know of its GPU, and how CUDA failures end the process.
#pragma once

#include <cuda_runtime_api.h>

namespace baton::cuda {

// The percentage of an SM's on-chip memory that is shared memory; the rest is L1. Kernels overlap
// on an SM only if they agree on it. The first value holds one attention block, and leaves the L1
// that the skinny GEMM needs for its loads in flight.
inline constexpr int kSkinnyCarveout = 30;
inline constexpr int kLargestCarveout = 100;

// A stream that someone else owns, and the GPU that it is on.
struct Stream {
  cudaStream_t handle = nullptr;
  int num_sms = 0;
  // Whether a kernel may start while the one before it still runs; see device/dependency.cuh.
  bool overlap_launches = false;
  // Whether the *_sm90.cu kernels may run.
  bool use_sm90_kernels = false;
  // For kernels that can work with any: that of the model's GEMMs, which they run between.
  int carveout = kSkinnyCarveout;
};

// Aborts unless `result` is success. After a device failure nothing on the device can be trusted,
// so the worker ends and its router deals with the requests.
void Check(cudaError_t result, const char* what);

}  // namespace baton::cuda
