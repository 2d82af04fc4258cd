// Loads the CUDA back end, a module of its own so that `baton` starts on a host with no CUDA
// libraries. Safe from any thread.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace baton {

// A back end on the visible GPU number `device_index`. Fails with UNAVAILABLE, saying what is
// missing, if the module was not built or the host has no driver or no such GPU.
absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int device_index);

// The number of visible GPUs; 0 wherever CreateCudaBackend would be UNAVAILABLE.
int CountCudaDevices();

// What the module exports, under the name kCudaModuleSymbol.
struct CudaModule {
  int (*count_devices)();
  absl::StatusOr<std::unique_ptr<Backend>> (*create_backend)(int device_index);
};
inline constexpr char kCudaModuleSymbol[] = "kBatonCudaModule";

}  // namespace baton
