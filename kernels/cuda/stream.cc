#include "kernels/cuda/stream.h"

#include "absl/log/log.h"

namespace baton::cuda {

void Check(cudaError_t result, const char* what) {
  if (result != cudaSuccess) LOG(FATAL) << what << " failed: " << cudaGetErrorString(result);
}

}  // namespace baton::cuda
