// Rounding activations to E4M3.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/formats/small_float.h"

namespace baton::cuda {

// To nearest, ties to even, and saturating.
__device__ inline void StoreE4M3(uint8_t* address, const Floats& x) {
  const auto pair = [&x](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({x[i], x[i + 1]}, __NV_SATFINITE, __NV_E4M3);
  };
  *reinterpret_cast<uint2*>(address) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// Calls body(i, col) for the vectors that a thread has of its block's row.
template <int kVectorsPerThread, typename Body>
__device__ inline void ForEachVector(int cols, Body body) {
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int col = (i * blockDim.x + threadIdx.x) * kVectorSize;
    if (col < cols) body(i, col);
  }
}

// A block stores its row, scaled so that the largest magnitude becomes the largest code.
template <typename T, int kVectorsPerThread>
__device__ inline void StoreFp8Row(const Fp8Rows& out, int row, int cols,
                                   const uint4 (&vectors)[kVectorsPerThread]) {
  float largest = 0;
  ForEachVector<kVectorsPerThread>(cols, [&](int i, int) {
    const Floats x = Unpack<T>(vectors[i]);
#pragma unroll
    for (const float value : x.values) largest = fmaxf(largest, fabsf(value));
  });
  // The floor keeps the reciprocal finite.
  largest = fmaxf(BlockReduce(largest, Max{}), 0x1p-100F);
  if (threadIdx.x == 0) out.scales[row] = largest / kMaxE4M3;
  const float factor = kMaxE4M3 / largest;
  ForEachVector<kVectorsPerThread>(cols, [&](int i, int col) {
    StoreE4M3(out.codes + static_cast<int64_t>(row) * cols + col, Unpack<T>(vectors[i]) * factor);
  });
}

}  // namespace baton::cuda
