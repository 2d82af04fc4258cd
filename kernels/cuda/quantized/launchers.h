// Launchers of the kernels that read tiles.
#pragma once

#include <cstdint>

#include "kernels/cuda/quantized/tile.h"
#include "kernels/cuda/stream.h"
#include "kernels/ops.h"

namespace baton::cuda {

// Enough for the query, key and value projections.
inline constexpr int kMaxLaunchSegments = 3;

// Fills the segments' columns of `out` with activation(in * rows^T + bias); or, if the one segment
// is interleaved, as a gated Linear does. `in` has its columns in the segments' order.
struct TileGemmArgs {
  Matrix out;
  Matrix in;
  const float* bias = nullptr;  // Optional; for the whole weight.
  Activation activation = Activation::kNone;
  int num_segments = 0;
  Segment segments[kMaxLaunchSegments];

  // Thread blocks that cover the rows, if each takes this many tiles of one segment's rows.
  constexpr int NumRowBlocks(int row_tiles_per_block) const {
    int count = 0;
    for (int i = 0; i < num_segments; ++i) {
      count += CeilDiv(segments[i].num_row_tiles(), row_tiles_per_block);
    }
    return count;
  }
};

// With `batch_invariant`, a token's result does not depend on the other tokens.
void LaunchTileGemm(const Stream& stream, const TileGemmArgs& args, bool batch_invariant);
void LaunchTileGemmSm90(const Stream& stream, const TileGemmArgs& args, bool batch_invariant);

// Decodes out.rows of a segment's rows, from `first_band` on, as they are stored.
void LaunchWiden(const Stream& stream, const Matrix& out, const Segment& segment, int first_band);

// Adds to each row of `out` the table's entry for it, if the segment holds that. The entry of row i
// is ids[indices[i]] - first_id, or ids[i] - first_id without indices.
struct AddEntriesArgs {
  Matrix out;
  Segment segment;
  const int32_t* ids = nullptr;
  const int32_t* indices = nullptr;
  int first_id = 0;
};
void LaunchAddEntries(const Stream& stream, const AddEntriesArgs& args);

// out[t][c] = in[t][columns[c]], or 0 where that is -1.
void LaunchGatherColumns(const Stream& stream, const Matrix& out, const Matrix& in,
                         const int32_t* columns);

}  // namespace baton::cuda
