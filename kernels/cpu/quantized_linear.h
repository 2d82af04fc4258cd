// Linear and Embed over weights laid out as quantized_panels.h says.
//
// Integer codes multiply inputs that are rounded to 8 bits, with a scale for each token and each 32
// stored columns; FP8 and plain parts multiply the inputs as they are. Every output adds up its
// blocks in order. So on one instruction set its bits depend neither on the other rows of the batch
// nor on the number of threads, and a cut between blocks changes no input's rounding.
#pragma once

#include <cstddef>

#include "kernels/cpu/thread_pool.h"
#include "kernels/ops.h"

namespace baton::cpu {

// The workspace that `weight` needs, for any number of input rows.
size_t QuantizedWorkspaceBytes(const Weight& weight);

// As Linear in linear.h.
void QuantizedLinear(const LinearArgs& args, void* workspace, ThreadPool& pool, bool repeats_input);

// Adds one row of a weight that is not gated to out[0, weight.cols). Safe from any thread.
void AddQuantizedRow(const Weight& weight, int row, float* out);

}  // namespace baton::cpu
