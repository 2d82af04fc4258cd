// Brings a tile of an FP8 cache into shared memory as 16-bit values, for kernels whose warps share
// it. Each lane stages its own chunks, so only the widened tile needs a barrier.
#pragma once

#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/small_float.cuh"
#include "kernels/kv_layout.h"

namespace baton::cuda {

template <int kHeadDim>
struct Fp8Tile {
  static constexpr int kBytes = kBlockSize * kHeadDim;
  static constexpr int kChunksPerRow = kHeadDim / 16;
  static constexpr int kChunksPerLane = kBytes / 16 / kWarpSize;

  // A warp starts copying the tile at `offset` of the cache. Rows from `num_rows` on become zero,
  // and in a general kernel so does what lies past the cache's head size.
  template <bool kIsGeneral = false>
  __device__ static void Stage(char* staging, const KvCache& cache, int64_t offset, int num_rows) {
    const char* tile = static_cast<const char*>(cache.data) + offset;
#pragma unroll
    for (int i = 0; i < kChunksPerLane; ++i) {
      const int chunk = i * kWarpSize + LaneIndex();
      const uint32_t to = SharedAddress(staging) + 16 * chunk;
      if constexpr (kIsGeneral) {
        const int row = chunk / kChunksPerRow;
        const int col = chunk % kChunksPerRow * 16;
        CopyAsync(to, tile + row * cache.head_dim + col, row < num_rows && col < cache.head_dim);
      } else {
        CopyAsync(to, tile + 16 * chunk, chunk / kChunksPerRow < num_rows);
      }
    }
  }

  // Once that has ended. place(row, chunk) is the offset in `wide` of a row's 16-byte chunk.
  template <typename T, typename Place>
  __device__ static void Widen(const char* staging, char* wide, Place place) {
#pragma unroll 2
    for (int i = 0; i < kChunksPerLane; ++i) {
      const int chunk = i * kWarpSize + LaneIndex();
      const int row = chunk / kChunksPerRow;
      const int first = chunk % kChunksPerRow * 2;
      const uint4 codes = LoadPacked(staging + 16 * chunk);
      StorePacked(wide + place(row, first), WidenE4M3<T>(codes.x, codes.y));
      StorePacked(wide + place(row, first + 1), WidenE4M3<T>(codes.z, codes.w));
    }
  }
};

}  // namespace baton::cuda
