// The ops of adapter_ops.h. For the thread that leads `pool`.
#pragma once

#include "kernels/adapter_ops.h"
#include "kernels/cpu/thread_pool.h"

namespace baton::cpu {

void Adapt(const AdaptArgs& args, ThreadPool& pool);
void Activate(const ActivateArgs& args, ThreadPool& pool);

}  // namespace baton::cpu
