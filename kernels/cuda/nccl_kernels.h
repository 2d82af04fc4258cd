// The kernels that finish what an NCCL all-gather has brought. For the back end's thread.
#pragma once

#include <cstddef>

#include "kernels/collective.h"
#include "kernels/cuda/stream.h"
#include "kernels/tensor.h"

namespace baton::cuda {

// out[i] is the sum of terms[rank][i], in float and in the order of the ranks. `count` is a
// multiple of 8, and `dtype` has 16 bits.
void LaunchSumInOrder(const Stream& stream, void* out, const void* terms, size_t count,
                      int num_ranks, DType dtype);

// Fills args.out from args.scratch, which holds every rank's `in`.
void LaunchPlaceSideBySide(const Stream& stream, const AllGatherArgs& args);

}  // namespace baton::cuda
