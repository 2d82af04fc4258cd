// QuantizerOps::Multiply. For the thread that leads `pool`.
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/quantizer_ops.h"

namespace baton::cpu {

void MultiplyFloats(const MultiplyArgs& args, ThreadPool& pool);

}  // namespace baton::cpu
