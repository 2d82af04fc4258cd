// The Linear op over weights laid out as panels.h says; it passes quantized ones on to
// quantized_linear.h. For the thread that leads `pool`.
//
// Every output is one chain of multiply-adds over the input features in order. So on one
// instruction set its bits depend neither on the other rows of the batch nor on the number of
// threads.
#pragma once

#include <cstddef>

#include "kernels/cpu/thread_pool.h"
#include "kernels/ops.h"

namespace baton::cpu {

// The workspace that `weight` needs, for any number of input rows.
size_t LinearWorkspaceBytes(const Weight& weight);

// `repeats_input` says that the workspace's last call had the same input, and other outputs of the
// same part of a weight. The input then need not be rounded again.
void Linear(const LinearArgs& args, float* workspace, ThreadPool& pool, bool repeats_input = false);

}  // namespace baton::cpu
