// The chains of the Sample op. For the thread that leads `pool`.
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/ops.h"

namespace baton::cpu {

// Draws the token of each row that has a chain, and writes it to the token table.
void RunChains(const SampleArgs& args, ThreadPool& pool);

}  // namespace baton::cpu
