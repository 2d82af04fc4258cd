// Owners of CUDA's handles.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

#include "kernels/cuda/stream.h"

namespace baton::cuda {

template <auto kDestroy>
struct Destroyer {
  template <typename Pointer>
  void operator()(Pointer handle) const {
    kDestroy(handle);
  }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;

// Lower numbers come first, and CUDA clamps them to what the GPU has.
inline constexpr int kHighestPriority = -100;

inline OwnedStream MakeStream(int priority = 0) {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "cudaStreamCreate");
  return OwnedStream(stream);
}

// Waiting for this event sleeps, where the default is to spin.
inline OwnedEvent MakeEvent() {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming),
        "cudaEventCreate");
  return OwnedEvent(event);
}

}  // namespace baton::cuda
