// Linear for a few tokens, where the whole cost is reading the weight once.
#pragma once

#include "kernels/cuda/stream.h"
#include "kernels/ops.h"

namespace baton::cuda {

// Beyond this, every block re-reading the input from L2 costs more than cuBLASLt's overheads.
inline constexpr int kMaxSkinnyRows = 16;

// Bias and activation are fused, so `args.scratch` is not used. An FP8 weight has `row_scales`,
// and widths that are multiples of 16.
void LaunchSkinnyGemm(const Stream& stream, const LinearArgs& args, const float* row_scales);

}  // namespace baton::cuda
