// The flash-attention state of 16 query rows in one warp's registers, shared by every attention
// kernel. Matrices are laid out as Mma describes, so a lane has a share of two rows: lane / 4, and
// the one 8 below it. `half` picks between them.
#pragma once

#include <cmath>

#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/small_float.cuh"
#include "kernels/kv_layout.h"

namespace baton::cuda {

inline constexpr float kLog2E = 1.4426950408889634F;

// A row keeps its reference score until another exceeds it by this much (log2), so that its output
// seldom needs rescaling. Weights then reach 256, which every type holds as precisely as 1.
inline constexpr float kMaxExponent = 8;

// Rows of kHeadDim 16-bit elements in shared memory. A row's 16-byte chunks are permuted by its
// index, so that the same chunk of 8 consecutive rows falls in 8 different banks.
template <int kHeadDim>
struct SharedTile {
  static constexpr int kChunks = kHeadDim / kVectorSize;
  static constexpr int kRowBytes = kHeadDim * 2;

  __device__ static int Offset(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (kChunks < 8 ? row / 2 % 4 : row % 8)) * 16;
  }

  // Calls body(row, chunk) for this lane's share of 16 rows.
  template <typename Body>
  __device__ static void ForEachChunk(Body body) {
#pragma unroll
    for (int i = 0; i < 16 * kChunks / kWarpSize; ++i) {
      body(i * (kWarpSize / kChunks) + LaneIndex() / kChunks, LaneIndex() % kChunks);
    }
  }

  // A warp starts copying one head's tile of a KV block. Rows from `num_rows` on become zero: their
  // slots may hold NaN, which a zero weight would not cancel. So does what lies past `row_size`.
  template <typename T>
  __device__ static void CopyKvTile(uint32_t shared, const T* tile, int num_rows, int row_size) {
    ForEachChunk([&](int row, int chunk) {
      CopyAsync(shared + Offset(row, chunk), tile + row * row_size + chunk * kVectorSize,
                row < num_rows && chunk * kVectorSize < row_size);
    });
  }

  // The same for a full tile that no other block will read, and that should leave L2 first.
  template <typename T>
  __device__ static void StreamKvTile(uint32_t shared, const T* tile) {
    ForEachChunk([&](int row, int chunk) {
      CopyAsyncWithPolicy(shared + Offset(row, chunk), tile + row * kHeadDim + chunk * kVectorSize,
                          CachePolicy(/*evict_first=*/true));
    });
  }
};

__device__ inline float Exp2(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Applies AttentionArgs::softcap to scores that are not yet scaled. The GPU's own tanh has too few
// bits for a cap of 50.
template <int kTiles>
__device__ void CapScores(float (&scores)[kTiles][4], float scale, float softcap) {
  if (softcap == 0) return;
  const float limit = __fdividef(softcap, scale);
  const float rate = __fdividef(2 * kLog2E, limit);
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    float& score = scores[i / 4][i % 4];
    score = limit - __fdividef(2 * limit, Exp2(score * rate) + 1);
  }
}

// The keys that each of a lane's two rows sees: first[half] to last[half], inclusive.
struct VisibleKeys {
  // `window` is 0 for none.
  __device__ static VisibleKeys At(int upper_position, int lower_position, int window) {
    return {{window == 0 ? 0 : upper_position - window + 1,
             window == 0 ? 0 : lower_position - window + 1},
            {upper_position, lower_position}};
  }

  template <int kTiles>
  __device__ void Mask(float (&scores)[kTiles][4], int first_key) const {
    const int own_key = first_key + LaneIndex() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int low = first[half] - own_key;
      const int high = last[half] - own_key;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int offset = i / 2 * 8 + i % 2;
        float& score = scores[i / 2][2 * half + i % 2];
        score = offset < low || offset > high ? -INFINITY : score;
      }
    }
  }

  int first[2];
  int last[2];
};

template <typename T, int kHeadDim>
struct WarpAttention {
  using Tile = SharedTile<kHeadDim>;

  // `scale` is the model's, times kLog2E: all exponentials here are powers of two.
  __device__ explicit WarpAttention(float scale) : scale(scale) {}

  __device__ void LoadQueries(uint32_t shared) {
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; ++k) {
      queries[k] = LoadMatrices(shared + Tile::Offset(LaneIndex() % 16, 2 * k + LaneIndex() / 16));
    }
  }

  // Turns scores into unnormalised weights, and says by how much the output so far must shrink.
  template <int kTiles>
  __device__ float2 Softmax(float (&scores)[kTiles][4]) {
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float best = -INFINITY;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) best = fmaxf(best, scores[i / 2][2 * half + i % 2]);
      best = WarpReduce<4>(best, Max{}) * scale;
      best = best > row_max[half] + kMaxExponent ? best : row_max[half];
      // A row that has seen no key yet must not compute infinity minus infinity.
      const float reference = best == -INFINITY ? 0 : best;
      shrink[half] = Exp2(row_max[half] - reference);
      row_max[half] = best;
      float sum = row_sum[half] * shrink[half];
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = Exp2(score * scale - reference);
        sum += score;
      }
      row_sum[half] = sum;
    }
    return {shrink[0], shrink[1]};
  }

  __device__ void ScaleOutput(float2 factor) {
#pragma unroll
    for (int i = 0; i < kHeadDim / 2; ++i) output[i / 4][i % 4] *= i % 4 < 2 ? factor.x : factor.y;
  }

  __device__ void Shrink(float2 factor) {
    if (__any_sync(kAllLanes, factor.x != 1 || factor.y != 1)) ScaleOutput(factor);
  }

  // The weights of 16 keys, as the `a` operand of their product with the values.
  __device__ static uint4 PackWeights(const float (&left)[4], const float (&right)[4]) {
    return {PackPair<T>(left[0], left[1]), PackPair<T>(left[2], left[3]),
            PackPair<T>(right[0], right[1]), PackPair<T>(right[2], right[3])};
  }

  // Attends to kKeys keys and values in SharedTiles. `mask` may hide some of their scores.
  template <int kKeys, typename MaskScores>
  __device__ void Attend(uint32_t keys, uint32_t values, MaskScores mask) {
    const int lane = LaneIndex();
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        const uint4 b = LoadMatrices(keys + n * 16 * Tile::kRowBytes +
                                     Tile::Offset(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        Mma<T>(scores[2 * n], queries[k], b.x, b.y);
        Mma<T>(scores[2 * n + 1], queries[k], b.z, b.w);
      }
    }
    mask(scores);
    Shrink(Softmax(scores));
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      const uint4 weights = PackWeights(scores[2 * k], scores[2 * k + 1]);
#pragma unroll
      for (int n = 0; n < kHeadDim / 16; ++n) {
        const uint4 b = LoadMatricesTransposed(values + k * 16 * Tile::kRowBytes +
                                               Tile::Offset(lane % 16, 2 * n + lane / 16));
        Mma<T>(output[2 * n], weights, b.x, b.y);
        Mma<T>(output[2 * n + 1], weights, b.z, b.w);
      }
    }
  }

  // The same for one block's tiles of FP8, which are loaded as if two values were one element. That
  // shuffles each run of 16 dimensions. With t = lane % 4, the lane's queries must hold dimensions
  // 4t to 4t + 3 of a run; and its two tiles of output hold the even and the odd ones of those.
  template <typename MaskScores>
  __device__ void AttendToFp8(uint32_t keys, uint32_t values, MaskScores mask) {
    using Bytes = SharedTile<kHeadDim / 2>;
    const int lane = LaneIndex();
    float scores[2][4] = {};
    const auto score = [&](int n, int k, uint32_t codes) {
      Mma<T>(scores[n], queries[k], WidenE4M3<T>(codes, 0, 1), WidenE4M3<T>(codes, 2, 3));
    };
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; k += 2) {
      const uint4 b =
          LoadMatrices(keys + Bytes::Offset(lane / 16 * 8 + lane % 8, k + lane / 8 % 2));
      score(0, k, b.x);
      score(1, k, b.z);
      score(0, k + 1, b.y);
      score(1, k + 1, b.w);
    }
    mask(scores);
    Shrink(Softmax(scores));
    const uint4 weights = PackWeights(scores[0], scores[1]);
    const auto add = [&](int run, uint32_t first, uint32_t second) {
      Mma<T>(output[2 * run], weights, WidenE4M3<T>(first, 0, 2), WidenE4M3<T>(second, 0, 2));
      Mma<T>(output[2 * run + 1], weights, WidenE4M3<T>(first, 1, 3), WidenE4M3<T>(second, 1, 3));
    };
#pragma unroll
    for (int run = 0; run < kHeadDim / 16; run += 2) {
      const uint4 b = LoadMatricesTransposed(values + Bytes::Offset(lane % 16, run + lane / 16));
      add(run, b.x, b.y);
      add(run + 1, b.z, b.w);
    }
  }

  // Divides the output by the softmax's denominators, and returns their log2. A row that saw no key
  // gets zero and minus infinity.
  __device__ float2 Normalize() {
    const float upper = WarpReduce<4>(row_sum[0], Plus{});
    const float lower = WarpReduce<4>(row_sum[1], Plus{});
    ScaleOutput({upper == 0 ? 0 : __fdividef(1, upper), lower == 0 ? 0 : __fdividef(1, lower)});
    return {row_max[0] + __log2f(upper), row_max[1] + __log2f(lower)};
  }

  float scale;
  uint4 queries[kHeadDim / 16];
  float output[kHeadDim / 8][4] = {};
  float row_max[2] = {-INFINITY, -INFINITY};  // Of the scaled scores, less up to kMaxExponent.
  float row_sum[2] = {};                      // This lane's share.
};

}  // namespace baton::cuda
