// What the tile GEMMs share: which rows a block has, and how its sums become outputs.
//
// Sums pass through shared memory as [token][row]. That joins those of warps or blocks that split
// the columns, and turns the tensor cores' layout into one that stores coalesce in.
#pragma once

#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/quantized/gemm_plan.h"

namespace baton::cuda {

// The rows and tokens of one thread block.
struct OutputTile {
  __device__ OutputTile(const TileGemmArgs& args, int row_block, int row_tiles_per_block,
                        int token_block, int tokens_per_block)
      : first_token(token_block * tokens_per_block),
        num_tokens(min(tokens_per_block, args.in.rows - first_token)),
        stride(SumsStride(row_tiles_per_block)) {
    for (segment = args.segments;; ++segment) {
      const int num_blocks = CeilDiv(segment->num_row_tiles(), row_tiles_per_block);
      if (row_block < num_blocks) break;
      row_block -= num_blocks;
    }
    first_row = row_block * row_tiles_per_block * kTileRows;
    num_row_tiles = min(row_tiles_per_block, CeilDiv(segment->rows - first_row, kTileRows));
  }

  __device__ int num_bands() const { return CeilDiv(num_row_tiles, kBandTiles); }

  const Segment* segment;
  int first_row;
  int num_row_tiles;
  int first_token;
  int num_tokens;
  int stride;
};

// The scales and biases of a lane's two rows. They are far away in memory, so they are read early.
class RowTerms {
 public:
  // `strip` counts the block's tiles of rows. Of those that split columns, one adds the bias.
  __device__ RowTerms(const TileGemmArgs& args, const OutputTile& tile, int strip, bool adds_bias)
      : row_(strip * kTileRows + LaneIndex() / 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.first_row + row_ + 8 * half;
      if (row >= tile.segment->rows) continue;
      scales_[half] = tile.segment->row_scales[row];
      if (adds_bias && args.bias != nullptr) {
        biases_[half] = args.bias[tile.segment->WeightRow(row)];
      }
    }
  }

  template <int kTiles>
  __device__ void StoreSums(const float (&sums)[kTiles][4], const OutputTile& tile,
                            float* shared) const {
    float* first = shared + LaneIndex() % 4 * 2 * tile.stride + row_;
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int half = i / 2 % 2;
      first[(i / 4 * 8 + i % 2) * tile.stride + 8 * half] =
          fmaf(sums[i / 4][i % 4], scales_[half], biases_[half]);
    }
  }

 private:
  int row_;
  float scales_[2] = {};
  float biases_[2] = {};
};

__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Stores those of four neighbouring outputs that lie before `end_col`.
template <typename T>
__device__ inline void StoreQuad(const Matrix& out, int token, int col, int end_col, float4 y) {
  const bool is_float = out.dtype == DType::kF32;
  if (col + 4 <= end_col && (col | out.cols) % 4 == 0) {
    if (is_float) {
      *reinterpret_cast<float4*>(Row<float>(out, token) + col) = y;
    } else {
      *reinterpret_cast<uint2*>(Row<T>(out, token) + col) = {PackPair<T>(y.x, y.y),
                                                             PackPair<T>(y.z, y.w)};
    }
    return;
  }
  const float values[] = {y.x, y.y, y.z, y.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (col + i >= end_col) break;
    if (is_float) {
      Row<float>(out, token)[col + i] = values[i];
    } else {
      Row<T>(out, token)[col + i] = static_cast<T>(values[i]);
    }
  }
}

// Finishes a block's outputs, as one of `num_threads`. total(i) gives the four sums at float i.
template <typename T, typename Total>
__device__ inline void StoreOutputs(const TileGemmArgs& args, const OutputTile& tile, int thread,
                                    int num_threads, Total total) {
  const Segment& segment = *tile.segment;
  const int quads_per_token = tile.num_row_tiles * (segment.interleaved ? 2 : 4);
  const int end_col = segment.first_row + segment.rows;
#pragma unroll 1
  for (int index = thread; index < tile.num_tokens * quads_per_token; index += num_threads) {
    const int token = index / quads_per_token;
    const int quad = index % quads_per_token;
    const int row = segment.interleaved ? quad / 2 * kTileRows + quad % 2 * 4 : quad * 4;
    const int segment_row = tile.first_row + row;
    if (segment_row >= segment.rows) continue;
    float4 y = total(token * tile.stride + row);
    const float4 up =
        segment.interleaved ? total(token * tile.stride + row + 8) : float4{1, 1, 1, 1};
    y = {Activate(args.activation, y.x) * up.x, Activate(args.activation, y.y) * up.y,
         Activate(args.activation, y.z) * up.z, Activate(args.activation, y.w) * up.w};
    StoreQuad<T>(args.out, tile.first_token + token, segment.WeightRow(segment_row), end_col, y);
  }
}

}  // namespace baton::cuda
