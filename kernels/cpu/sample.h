// The Sample op. For the thread that leads `pool`.
//
// One thread samples a whole row, so its result depends on neither the batch nor the number of
// threads. NaN counts as minus infinity.
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/ops.h"

namespace baton::cpu {

void Sample(const SampleArgs& args, ThreadPool& pool);

}  // namespace baton::cpu
