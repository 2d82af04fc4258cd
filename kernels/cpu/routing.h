// Choosing each token's experts. For the thread that leads `pool`.
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/mixture_ops.h"

namespace baton::cpu {

// `logits` is the router's product.
void ChooseExperts(const RouteArgs& args, const Matrix& logits, ThreadPool& pool);

}  // namespace baton::cpu
