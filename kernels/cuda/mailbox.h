// The pinned memory through which a GPU's stream calls the host, and the kernels that use it.
#pragma once

#include <cstdint>

#include "kernels/backend.h"
#include "kernels/cuda/stream.h"

namespace baton::cuda {

struct Mailbox {
  void (*function)(void*) = nullptr;
  void* argument = nullptr;
  // The GPU sets it once it has written the rest. The host clears it once the call has returned.
  uint32_t is_pending = 0;
};

// Copies the call's inputs, and posts it.
void LaunchPostCall(const Stream& stream, const HostCall& call, Mailbox* mailbox);
// Spins until the call has returned, and copies its result.
void LaunchAwaitCall(const Stream& stream, const HostCopy& result, const Mailbox* mailbox);

}  // namespace baton::cuda
