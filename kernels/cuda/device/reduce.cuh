// Reductions in a fixed order, whose result every participating thread receives.
#pragma once

#include <cstdint>

namespace baton::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

__device__ inline int LaneIndex() { return threadIdx.x % kWarpSize; }
__device__ inline int WarpIndex() { return threadIdx.x / kWarpSize; }

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over each aligned group of kLanes lanes. The whole warp calls it.
template <int kLanes = kWarpSize, typename T, typename Op>
__device__ inline T WarpReduce(T value, Op op) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Over a block of whole warps. Zero must be the identity of `op`.
template <typename T, typename Op>
__device__ inline T BlockReduce(T value, Op op) {
  __shared__ T per_warp[kWarpSize];
  value = WarpReduce(value, op);
  __syncthreads();  // An earlier call may still be reading.
  if (LaneIndex() == 0) per_warp[WarpIndex()] = value;
  __syncthreads();
  return WarpReduce(LaneIndex() < blockDim.x / kWarpSize ? per_warp[LaneIndex()] : T{0}, op);
}

// The sum of `value` over this thread and those before it.
template <typename T>
__device__ inline T BlockPrefixSum(T value) {
  __shared__ T per_warp[kWarpSize];
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (LaneIndex() >= distance) value += earlier;
  }
  __syncthreads();  // An earlier call may still be reading.
  if (LaneIndex() == kWarpSize - 1) per_warp[WarpIndex()] = value;
  __syncthreads();
  return value + WarpReduce(LaneIndex() < WarpIndex() ? per_warp[LaneIndex()] : T{0}, Plus{});
}

}  // namespace baton::cuda
