// How Hopper's tile GEMM divides a product among thread blocks. Pure.
#pragma once

#include "kernels/cuda/quantized/launchers.h"

namespace baton::cuda {

inline constexpr int kMaxTileStages = 16;
inline constexpr int kMaxBlockTokens = 128;

// What the registers allow. With few tokens, the next kernel's blocks must fit beside this one's.
constexpr int MaxBlockBands(int tokens) { return tokens == 32 || tokens == 64 ? 4 : 2; }
constexpr int MaxBlocksPerSm(int tokens) { return tokens <= 16 ? 3 : 1; }

struct TileGemmPlan {
  int tokens_per_block = 0;  // A power of two, from 8 to kMaxBlockTokens.
  int bands_per_block = 0;
  int num_splits = 0;  // Of the columns; at most 8, the size of a cluster.
  int ring_bytes = 0;  // At least two stages, and the block's sums.
};

// With `batch_invariant`, the order of each sum depends on the weight alone.
TileGemmPlan PlanTileGemm(const TileGemmArgs& args, int num_sms, bool batch_invariant);

}  // namespace baton::cuda
