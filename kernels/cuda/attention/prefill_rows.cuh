// What the prefill kernels share: where a tile's rows lie, and which keys they see.
#pragma once

#include "kernels/cuda/attention/warp_attention.cuh"
#include "kernels/cuda/attention/work.h"

namespace baton::cuda {

// The keys of a tile, in steps of kKeys.
template <int kKeys>
struct KeySteps {
  __device__ KeySteps(const PrefillTile& tile, const AttentionWork& work, int window) {
    const int first_position = tile.seq_len - tile.query_len + work.TokenOfRow(tile.first_row);
    begin = window == 0 ? 0 : max(0, first_position - window + 1) / kKeys * kKeys;
    end = tile.cost;
    common_begin = window == 0 ? 0 : end - window;
    common_end = first_position + 1;
  }

  __device__ bool NeedsMask(int first_key) const {
    return first_key < common_begin || first_key + kKeys > common_end;
  }

  // The keys that some row sees, and those that every row sees.
  int begin;
  int end;
  int common_begin;
  int common_end;
};

// One warp's 16 rows of a tile, for one KV head. kIsGeneral is as in variants.cuh.
template <typename T, int kHeadDim, bool kIsGeneral = false>
class PrefillRows {
 public:
  using Tile = SharedTile<kHeadDim>;
  // The shared memory that queries, or outputs, pass through to make their accesses 16 bytes wide.
  static constexpr int kBytes = 16 * Tile::kRowBytes;

  __device__ PrefillRows(const PrefillTile& tile, const AttentionWork& work, int kv_head, int warp,
                         int head_dim = kHeadDim)
      : tile_(tile),
        work_(work),
        first_head_(kv_head * work.group_size),
        first_row_(tile.first_row + 16 * warp),
        head_dim_(head_dim) {}

  __device__ VisibleKeys Visible(int window) const {
    const int row = first_row_ + LaneIndex() / 4;
    return VisibleKeys::At(PositionOf(row), PositionOf(row + 8), window);
  }

  __device__ void CopyQueries(const Matrix& qkv, const char* shared) const {
    Tile::ForEachChunk([&](int row, int chunk) {
      const bool exists = Exists(row, chunk);
      CopyAsync(SharedAddress(shared) + Tile::Offset(row, chunk),
                exists ? Head(qkv, row) + chunk * kVectorSize : qkv.data, exists);
    });
  }

  __device__ void WriteOutput(WarpAttention<T, kHeadDim>& attention, const Matrix& out,
                              char* shared) const {
    attention.Normalize();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * Tile::kChunks; ++i) {
      const float* pair = &attention.output[i / 2][i % 2 * 2];
      const int offset = Tile::Offset(LaneIndex() / 4 + i % 2 * 8, i / 2) + LaneIndex() % 4 * 4;
      *reinterpret_cast<uint32_t*>(shared + offset) = PackPair<T>(pair[0], pair[1]);
    }
    __syncwarp();
    Tile::ForEachChunk([&](int row, int chunk) {
      if (!Exists(row, chunk)) return;
      StorePacked(Head(out, row) + chunk * kVectorSize,
                  LoadPacked(shared + Tile::Offset(row, chunk)));
    });
  }

 private:
  __device__ bool Exists(int row, int chunk) const {
    return first_row_ + row < tile_.query_len * work_.group_size &&
           (!kIsGeneral || chunk * kVectorSize < head_dim_);
  }

  __device__ int PositionOf(int row) const {
    return tile_.seq_len - tile_.query_len + work_.TokenOfRow(row);
  }

  __device__ T* Head(const Matrix& matrix, int row) const {
    const int token = work_.TokenOfRow(first_row_ + row);
    const int head = first_head_ + first_row_ + row - token * work_.group_size;
    return Row<T>(matrix, tile_.first_token + token) + head * (kIsGeneral ? head_dim_ : kHeadDim);
  }

  PrefillTile tile_;
  const AttentionWork& work_;
  int first_head_;
  int first_row_;
  int head_dim_;
};

}  // namespace baton::cuda
