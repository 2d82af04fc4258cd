// The CUDA back end's events, graphs and block copiers, as kernels/backend.h describes them.
#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "kernels/backend.h"
#include "kernels/cuda/stream.h"

namespace baton::cuda {

// The current device must be the stream's.
std::unique_ptr<Event> CreateEvent(const Stream& stream);
std::unique_ptr<Graph> CaptureGraph(const Stream& stream, absl::FunctionRef<void()> enqueue);
std::unique_ptr<BlockCopier> CreateBlockCopier(int device_index);

}  // namespace baton::cuda
