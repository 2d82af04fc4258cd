// What the back end lends to its families of ops, all of which outlives them.
#pragma once

#include <functional>
#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/stream.h"

namespace baton::cuda {

struct OpContext {
  OpShapes shapes;
  Backend& backend;
  std::function<const Stream&()> stream;  // Also makes the device the calling thread's.
};

std::shared_ptr<MixtureOps> CreateMixtureOps(const OpContext& context);
std::shared_ptr<LatentOps> CreateLatentOps(const OpContext& context);
std::shared_ptr<QuantizerOps> CreateQuantizerOps(const OpContext& context);

}  // namespace baton::cuda
