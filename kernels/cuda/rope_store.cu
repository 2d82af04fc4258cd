#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/fp8_rows.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 128;

// A lane holds one vector from each half of a head, so both elements of a rotated pair are its own.
constexpr int LanesPerHead(int head_dim) { return head_dim / (2 * kVectorSize); }

// Grid: (tokens, groups of heads).
template <typename T, int kHeadDim>
__global__ void __launch_bounds__(kThreads) RopeStoreKernel(const RopeStoreArgs args) {
  constexpr int kLanes = LanesPerHead(kHeadDim);
  constexpr int kHalf = kHeadDim / 2;
  LetNextKernelStart();
  WaitForEarlierKernels();

  const int token = blockIdx.x;
  const int head = (blockIdx.y * kThreads + threadIdx.x) / kLanes;
  const int col = threadIdx.x % kLanes * kVectorSize;
  const int num_kv_heads = args.cache.num_kv_heads;
  const bool exists = head < args.num_heads + 2 * num_kv_heads;
  const bool is_query = head < args.num_heads;
  const bool is_value = head >= args.num_heads + num_kv_heads;
  const int position = args.batch.positions[token];
  const int slot = args.batch.slots[token];

  // Lanes past the last head only take part in the shuffles.
  T* source = Row<T>(args.qkv, token) + (exists ? head : 0) * kHeadDim + col;
  Floats low = exists ? LoadVector(source) : Floats{};
  Floats high = exists ? LoadVector(source + kHalf) : Floats{};

  if (args.query_gain != nullptr) {
    const float squares = WarpReduce<kLanes>(Sum(low * low) + Sum(high * high), Plus{});
    if (!is_value) {
      const float scale = rsqrtf(squares / kHeadDim + args.epsilon);
      const float* gain = (is_query ? args.query_gain : args.key_gain) + col;
      low = low * scale * LoadVector(gain);
      high = high * scale * LoadVector(gain + kHalf);
    }
  }
  if (args.cos_sin != nullptr && !is_value) {
    const float* angles = args.cos_sin + static_cast<int64_t>(position) * kHeadDim + col;
    const Floats cos = LoadVector(angles);
    const Floats sin = LoadVector(angles + kHalf);
    const Floats rotated_low = low * cos + high * sin * -1.0F;
    high = high * cos + low * sin;
    low = rotated_low;
  }

  T* destination = source;
  if (!is_query) {
    if (!exists || slot < 0) return;
    // A block's value tiles follow its key tiles, as the value heads follow the key heads.
    const int64_t offset = args.cache.KeyOffset(slot / kBlockSize, head - args.num_heads) +
                           slot % kBlockSize * kHeadDim + col;
    if (args.cache.dtype == DType::kFp8) {
      StoreE4M3(static_cast<uint8_t*>(args.cache.data) + offset, low);
      StoreE4M3(static_cast<uint8_t*>(args.cache.data) + offset + kHalf, high);
      return;
    }
    destination = static_cast<T*>(args.cache.data) + offset;
  }
  StoreVector(destination, low);
  StoreVector(destination + kHalf, high);
}

// Two elements of a head that a lane holds: a rotated pair, or neighbours past those.
__device__ int2 ColumnsOfPair(int pair, int rotary_dim) {
  return 2 * pair < rotary_dim ? int2{pair, pair + rotary_dim / 2} : int2{2 * pair, 2 * pair + 1};
}

// For any head size and rotary_dim, with a warp for each head. Grid: (tokens, groups of heads).
template <typename T>
__global__ void __launch_bounds__(kThreads) GeneralRopeStoreKernel(const RopeStoreArgs args) {
  constexpr int kPairsPerLane = kMaxHeadDim / 2 / kWarpSize;
  LetNextKernelStart();
  WaitForEarlierKernels();
  const int token = blockIdx.x;
  const int head = blockIdx.y * (kThreads / kWarpSize) + WarpIndex();
  const int head_dim = args.cache.head_dim;
  const bool is_query = head < args.num_heads;
  const bool is_value = head >= args.num_heads + args.cache.num_kv_heads;
  const int slot = args.batch.slots[token];
  if (head >= args.num_heads + 2 * args.cache.num_kv_heads || (!is_query && slot < 0)) return;

  const auto for_each_pair = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      const int pair = i * kWarpSize + LaneIndex();
      if (2 * pair < head_dim) body(i, ColumnsOfPair(pair, args.rotary_dim));
    }
  };
  T* source = Row<T>(args.qkv, token) + head * head_dim;
  float2 x[kPairsPerLane] = {};
  for_each_pair([&](int i, int2 cols) {
    x[i] = {static_cast<float>(source[cols.x]), static_cast<float>(source[cols.y])};
  });
  if (args.query_gain != nullptr && !is_value) {
    float squares = 0;
    for_each_pair([&](int i, int2) { squares += x[i].x * x[i].x + x[i].y * x[i].y; });
    const float scale = rsqrtf(WarpReduce(squares, Plus{}) / head_dim + args.epsilon);
    const float* gain = is_query ? args.query_gain : args.key_gain;
    for_each_pair([&](int i, int2 cols) {
      x[i] = {x[i].x * scale * gain[cols.x], x[i].y * scale * gain[cols.y]};
    });
  }
  if (args.cos_sin != nullptr && !is_value) {
    const float* angles = args.cos_sin + int64_t{args.batch.positions[token]} * args.rotary_dim;
    for_each_pair([&](int i, int2 cols) {
      if (cols.x >= args.rotary_dim) return;
      const float cos = angles[cols.x];
      const float sin = angles[cols.y];
      x[i] = {x[i].x * cos - x[i].y * sin, x[i].y * cos + x[i].x * sin};
    });
  }

  const int64_t offset =
      args.cache.KeyOffset(slot / kBlockSize, head - args.num_heads) + slot % kBlockSize * head_dim;
  const auto store = [&](int col, float value) {
    if (is_query) {
      source[col] = static_cast<T>(value);
    } else if (args.cache.dtype == DType::kFp8) {
      static_cast<uint8_t*>(args.cache.data)[offset + col] =
          __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
    } else {
      static_cast<T*>(args.cache.data)[offset + col] = static_cast<T>(value);
    }
  };
  for_each_pair([&](int i, int2 cols) {
    store(cols.x, x[i].x);
    store(cols.y, x[i].y);
  });
}

}  // namespace

void LaunchRopeStore(const Stream& stream, const RopeStoreArgs& given) {
  RopeStoreArgs args = given;
  if (args.rotary_dim == 0 || args.cos_sin == nullptr) args.rotary_dim = args.cache.head_dim;
  const int heads = args.num_heads + 2 * args.cache.num_kv_heads;
  if (!IsUsualHeadDim(args.cache.head_dim) || args.rotary_dim != args.cache.head_dim) {
    const dim3 grid(args.batch.num_tokens, CeilDiv(heads, kThreads / kWarpSize));
    return WithElementType(args.qkv.dtype, [&]<typename T>(T) {
      Launch(stream, GeneralRopeStoreKernel<T>, {grid, kThreads}, args);
    });
  }
  const dim3 grid(args.batch.num_tokens,
                  CeilDiv(heads * LanesPerHead(args.cache.head_dim), kThreads));
  WithHeadType(args.qkv.dtype, args.cache.head_dim, [&]<typename T, typename HeadDim>(T, HeadDim) {
    Launch(stream, RopeStoreKernel<T, HeadDim::value>, {grid, kThreads}, args);
  });
}

}  // namespace baton::cuda
