// What the back end lends to its families of ops, all of which outlives them.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cpu/stream.h"
#include "kernels/cpu/thread_pool.h"

namespace baton::cpu {

struct OpContext {
  OpShapes shapes;
  Backend& backend;
  Stream& stream;
  ThreadPool& pool;  // For ops on the stream.
};

std::shared_ptr<MixtureOps> CreateMixtureOps(const OpContext& context);
std::shared_ptr<LatentOps> CreateLatentOps(const OpContext& context);
std::shared_ptr<QuantizerOps> CreateQuantizerOps(const OpContext& context);

}  // namespace baton::cpu
