// The ops that LoRA adapters need, and how adapters lie in device memory. As in ops.h, every
// pointer is device memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/ops.h"
#include "kernels/tensor.h"

namespace baton {

inline constexpr int kAdapterTileTokens = 16;
// A rank is padded with zeros to a multiple of this.
inline constexpr int kAdapterRankStep = 16;
inline constexpr int kMaxAdapterRank = 256;
// The modules that one Linear may stack, each with its own A and B.
inline constexpr int kMaxAdapterParts = 3;
// A back end may sum over this many inputs at a time, and keep each sum in the scratch.
inline constexpr int kAdapterSplitCols = 1024;

// What one adapter adds to one Linear. A slot starts with an array of these. The offsets are bytes
// from the slot's start, aligned to 16, and lead to elements of the activation type.
struct AdapterSite {
  int64_t a_offset = 0;  // [parts][rank][inputs]
  int64_t b_offset = 0;  // [outputs][rank], times the adapter's scale.
  int64_t rank = 0;      // 0 leaves the Linear as it is.
};

// Tokens of a step that share an adapter, so that its matrices are read once for them all.
struct AdapterTile {
  int32_t slot = -1;                                    // -1 pads a graph's tiles.
  std::array<int32_t, kAdapterTileTokens> tokens = {};  // Rows of the batch, and then -1.
};

// No token is in two tiles. Copies alone write these and the slots, never ops.
struct AdapterTiles {
  const AdapterTile* tiles = nullptr;
  int count = 0;
};

// For each token t of a tile, and each part p of the columns: out[t][p] += B[p] * (A[p] * in[t]).
// The inner product is rounded to the activation type. A token's result depends on no other.
struct AdaptArgs {
  Matrix out;
  Matrix in;
  std::array<int, kMaxAdapterParts> part_cols = {};  // Then zeros. Together they are out.cols.
  int site = 0;
  AdapterTiles tiles;
  const void* slots = nullptr;
  size_t slot_bytes = 0;
  int max_rank = 0;          // A multiple of kAdapterRankStep.
  float* scratch = nullptr;  // Of AdaptScratchBytes.
};

constexpr size_t AdaptScratchBytes(int num_tiles, int num_parts, int max_rank, int in_cols) {
  return sizeof(float) * num_tiles * CeilDiv(in_cols, kAdapterSplitCols) * num_parts * max_rank *
         kAdapterTileTokens;
}

// The activation of LinearArgs by itself, for when an adapter must come between. It is gated if
// `in` has twice the columns of `out`.
struct ActivateArgs {
  Matrix out;
  Matrix in;
  Activation activation = Activation::kNone;
};

}  // namespace baton
