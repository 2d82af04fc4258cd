// How the tile GEMMs divide a product among thread blocks. Pure.
#pragma once

#include "kernels/cuda/quantized/launchers.h"

namespace baton::cuda {

// Floats from one token's sums to the next. The padding spreads a warp's stores over all banks.
constexpr int SumsStride(int row_tiles) { return row_tiles * kTileRows + 4; }

// The most that a block can have on every supported GPU.
inline constexpr int kPortableSharedBytes = 99 << 10;
inline constexpr int kMaxGemmWarps = 15;
inline constexpr int kMaxWarpStages = 8;
inline constexpr int kMaxWarpGemmTokens = 32;

// For the portable kernel, whose warps each multiply a tile of their own.
struct WarpGemmPlan {
  int num_tokens = 0;  // Of a block.
  int row_warps = 0;
  int col_warps = 0;
  int num_stages = 0;  // Even, and not 0.
  int tile_bytes = 0;  // Of the largest.
  int shared_bytes = 0;

  constexpr int num_warps() const { return row_warps * col_warps; }
  // The padding keeps a matrix load from meeting a bank twice.
  constexpr int token_bytes() const { return col_warps * kTileCols * 2 + 16; }
  constexpr int input_bytes() const { return num_tokens * token_bytes(); }
  constexpr int stage_bytes() const { return input_bytes() + num_warps() * tile_bytes; }
};

// With `batch_invariant`, the order of each sum depends on the weight alone.
WarpGemmPlan PlanWarpGemm(const TileGemmArgs& args, int num_sms, bool batch_invariant);

// What an SM has for rings, beside two blocks' barriers and the driver's share.
inline constexpr int kHopperSharedBytes = 224 << 10;
inline constexpr int kMaxRingStages = 16;
inline constexpr int kMinBlockTokens = 16;
inline constexpr int kMaxBlockTokens = 128;
inline constexpr int kBlockBands = 2;
inline constexpr int kBlockRowTiles = kBlockBands * kBandTiles;

// For Hopper's kernel, whose warpgroups each multiply a band.
struct WarpgroupGemmPlan {
  int tokens_per_block = 0;  // A power of two.
  int num_splits = 0;        // Of the columns, among the blocks of a cluster.
  int ring_bytes = 0;        // At least two stages, and the block's sums.
};

WarpgroupGemmPlan PlanWarpgroupGemm(const TileGemmArgs& args, int num_sms, bool batch_invariant);

}  // namespace baton::cuda
