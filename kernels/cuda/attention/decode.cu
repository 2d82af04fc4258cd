// Paged attention for sequences with one query, which is bound by reading the cache.
//
// A block takes one split of one KV head. Its warps take the split's KV blocks in turn, each
// through a pipeline of its own, and meet only to merge. Where a sequence has several splits, the
// block that finishes last merges those too, which saves a second kernel.
#include "kernels/cuda/attention/merge.cuh"
#include "kernels/cuda/attention/variants.cuh"
#include "kernels/cuda/attention/warp_attention.cuh"
#include "kernels/cuda/attention/work.h"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

template <int kHeadDim, bool kIsFp8>
struct Shape {
  // The cache's rows, counted in 16-bit elements.
  static constexpr int kRowSize = kIsFp8 ? kHeadDim / 2 : kHeadDim;
  static constexpr int kStages = kIsFp8 ? 4 : 2;
  // At most 64 KiB of shared memory, which every supported GPU has.
  static constexpr int kWarps = kHeadDim == 256 ? 2 : 4;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kTileBytes = kBlockSize * kRowSize * 2;
  static constexpr int kWarpBytes = kStages * 2 * kTileBytes;
  static constexpr int kSharedBytes = kWarps * kWarpBytes;
  // A warp's result reuses its stages: kDecodeRows rows of floats, each followed by its weight.
  static constexpr int kResultStride = kHeadDim + 8;
  static_assert(kDecodeRows * kResultStride * sizeof(float) <= kWarpBytes);
};

// The query heads of this block.
struct Heads {
  __device__ explicit Heads(int group_size) {
    const int blocks_per_kv_head = CeilDiv(group_size, kDecodeRows);
    const int offset = blockIdx.x % blocks_per_kv_head * kDecodeRows;
    kv_head = blockIdx.x / blocks_per_kv_head;
    first = kv_head * group_size + offset;
    count = min(kDecodeRows, group_size - offset);
  }

  int kv_head;
  int first;
  int count;
};

// Leaves a warp's rows of output in `shared`, each followed by its weight.
template <bool kIsFp8, typename T, int kHeadDim>
__device__ void StoreResult(WarpAttention<T, kHeadDim>& attention, int num_rows, char* shared) {
  const int lane = LaneIndex();
  const float2 weights = attention.Normalize();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    if (row >= num_rows) continue;
    float* result = reinterpret_cast<float*>(shared) + row * Shape<kHeadDim, kIsFp8>::kResultStride;
#pragma unroll
    for (int n = 0; n < kHeadDim / 8; ++n) {
      const float* pair = &attention.output[n][2 * half];
      if constexpr (kIsFp8) {
        result[n / 2 * 16 + lane % 4 * 4 + n % 2] = pair[0];
        result[n / 2 * 16 + lane % 4 * 4 + n % 2 + 2] = pair[1];
      } else {
        *reinterpret_cast<float2*>(result + 8 * n + lane % 4 * 2) = {pair[0], pair[1]};
      }
    }
    if (lane % 4 == 0) result[kHeadDim] = half == 0 ? weights.x : weights.y;
  }
}

// One warp attends to its KV blocks, and leaves its result in `shared`.
template <typename T, int kHeadDim, bool kIsFp8, bool kIsGeneral>
__device__ void AttendToSplit(const AttentionArgs& args, const DecodeSplit& split,
                              const Heads& heads, char* shared) {
  using S = Shape<kHeadDim, kIsFp8>;
  constexpr int kStages = S::kStages;
  const int head_dim = kIsGeneral ? args.cache.head_dim : kHeadDim;
  const int lane = LaneIndex();
  const auto visible = VisibleKeys::At(split.seq_len - 1, split.seq_len - 1, args.sliding_window);
  const int window_start = max(visible.first[0], 0) / kBlockSize;
  const int seq_blocks = CeilDiv(split.seq_len, kBlockSize);
  const int split_blocks = CeilDiv(seq_blocks - window_start, split.count);
  const int begin = window_start + split.index * split_blocks + WarpIndex();
  const int end = min(seq_blocks, window_start + (split.index + 1) * split_blocks);

  // Each lane holds one of the warp's next 32 table entries, so a copy never waits for its address.
  const int32_t* table = args.batch.block_tables + split.block_table_start;
  int table_entry = 0;
  const auto stage_of = [&](int turn) {
    return SharedAddress(shared) + turn % kStages * 2 * S::kTileBytes;
  };
  const auto start_copy = [&](int turn) {
    const int index = begin + turn * S::kWarps;
    if (index < end) {
      if (turn % kWarpSize == 0) table_entry = table[min(index + lane * S::kWarps, end - 1)];
      const int block = __shfl_sync(kAllLanes, table_entry, turn % kWarpSize);
      const int rows = split.seq_len - index * kBlockSize;
      const auto copy = [&](uint32_t to, int64_t offset) {
        const auto* cache = static_cast<const uint16_t*>(args.cache.data);
        const uint16_t* tile = cache + (kIsFp8 ? offset >> 1 : offset);
        using Tile = SharedTile<S::kRowSize>;
        if (!kIsGeneral && rows >= kBlockSize) return Tile::StreamKvTile(to, tile);
        Tile::CopyKvTile(to, tile, rows, kIsFp8 ? head_dim / 2 : head_dim);
      };
      copy(stage_of(turn), args.cache.KeyOffset(block, heads.kv_head));
      copy(stage_of(turn) + S::kTileBytes, args.cache.ValueOffset(block, heads.kv_head));
    }
    CommitCopies();
  };

  WarpAttention<T, kHeadDim> attention(args.scale * kLog2E);
  const T* queries =
      Row<T>(args.qkv, split.seq) + heads.first * head_dim + lane % 4 * (kIsFp8 ? 4 : 2);
  constexpr int kSecondPair = kIsFp8 ? 2 : 8;
  const auto query_pair = [&](int row, int col) {
    return row < heads.count && col < head_dim
               ? *reinterpret_cast<const uint32_t*>(queries + row * head_dim + col)
               : 0;
  };
#pragma unroll
  for (int k = 0; k < kHeadDim / 16; ++k) {
    attention.queries[k] = {query_pair(lane / 4, 16 * k), query_pair(lane / 4 + 8, 16 * k),
                            query_pair(lane / 4, 16 * k + kSecondPair),
                            query_pair(lane / 4 + 8, 16 * k + kSecondPair)};
  }

#pragma unroll
  for (int turn = 0; turn < kStages; ++turn) start_copy(turn);
  for (int turn = 0, index = begin; index < end; ++turn, index += S::kWarps) {
    WaitForCopies<kStages - 1>();
    __syncwarp();
    const auto mask = [&](auto& scores) {
      if constexpr (kIsGeneral) CapScores(scores, args.scale, args.softcap);
      visible.Mask(scores, index * kBlockSize);
    };
    if constexpr (kIsFp8) {
      attention.AttendToFp8(stage_of(turn), stage_of(turn) + S::kTileBytes, mask);
    } else {
      attention.template Attend<kBlockSize>(stage_of(turn), stage_of(turn) + S::kTileBytes, mask);
    }
    __syncwarp();
    start_copy(turn + kStages);
  }
  StoreResult<kIsFp8>(attention, heads.count, shared);
}

// Whether every other split of this block's sequence and heads has left its partial result.
__device__ bool IsLastToArrive(const DecodeSplit& split, const AttentionWork& work) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    int32_t* arrivals = work.arrivals + split.first_partial * work.blocks_per_split + blockIdx.x;
    __threadfence();
    is_last = atomicAdd(arrivals, 1) == split.count - 1;
    __threadfence();
    if (is_last) *arrivals = 0;
  }
  return __syncthreads_or(is_last) != 0;
}

// Grid: (work.blocks_per_split, splits).
template <typename T, int kHeadDim, bool kIsFp8, bool kIsGeneral>
__global__ void __launch_bounds__(Shape<kHeadDim, kIsFp8>::kThreads)
    DecodeAttentionKernel(const AttentionArgs args, const AttentionWork work) {
  using S = Shape<kHeadDim, kIsFp8>;
  extern __shared__ __align__(128) char shared[];
  LetNextKernelStart();
  WaitForEarlierKernels();
  const DecodeSplit split = work.splits[blockIdx.y];
  if (split.count == 0) return;
  const Heads heads(work.group_size);

  AttendToSplit<T, kHeadDim, kIsFp8, kIsGeneral>(args, split, heads,
                                                 shared + WarpIndex() * S::kWarpBytes);
  __syncthreads();

  const int head_dim = kIsGeneral ? args.cache.head_dim : kHeadDim;
  const auto for_each_quad = [&](auto body) {
    for (int i = threadIdx.x * 4; i < heads.count * head_dim; i += S::kThreads * 4) {
      body(i / head_dim, i % head_dim);
    }
  };
  const auto write_output = [&](int row, int col, float4 y) {
    T* out = Row<T>(args.out, split.seq) + (heads.first + row) * head_dim + col;
    *reinterpret_cast<uint2*>(out) = {PackPair<T>(y.x, y.y), PackPair<T>(y.z, y.w)};
  };
  const auto partial_row = [&](int split_index, int row) {
    return (split.first_partial + split_index) * args.num_heads + heads.first + row;
  };
  const auto partial_output = [&](int index, int col) {
    return reinterpret_cast<float4*>(work.partial_outputs + index * head_dim + col);
  };

  for_each_quad([&](int row, int col) {
    const Partial merged = Merge<S::kWarps>(S::kWarps, [&](int warp) {
      const float* result =
          reinterpret_cast<const float*>(shared + warp * S::kWarpBytes) + row * S::kResultStride;
      return Partial{*reinterpret_cast<const float4*>(result + col), result[kHeadDim]};
    });
    if (split.count == 1) return write_output(row, col, merged.output);
    const int index = partial_row(split.index, row);
    *partial_output(index, col) = merged.output;
    if (col == 0) work.partial_weights[index] = merged.weight;
  });
  if (split.count == 1 || !IsLastToArrive(split, work)) return;

  for_each_quad([&](int row, int col) {
    const Partial merged = Merge<12>(split.count, [&](int split_index) {
      const int index = partial_row(split_index, row);
      return Partial{__ldcg(partial_output(index, col)), __ldcg(work.partial_weights + index)};
    });
    write_output(row, col, merged.output);
  });
}

}  // namespace

void LaunchDecodeAttention(const Stream& stream, const AttentionArgs& args,
                           const AttentionWork& work) {
  const dim3 grid(work.blocks_per_split, work.MaxSplits(args.batch.num_decode_seqs));
  // A sequence or two gain more from overlapping other kernels than from several blocks per SM.
  const bool is_small = args.batch.num_decode_seqs * work.blocks_per_split <= stream.num_sms / 8;
  const int carveout = is_small ? stream.carveout : kLargestCarveout;
  WithVariant(args, [&]<typename T, int kHeadDim, bool kIsGeneral>() {
    using S = Shape<kHeadDim, false>;
    static_assert(S::kSharedBytes == Shape<kHeadDim, true>::kSharedBytes);
    Launch(stream,
           args.cache.dtype == DType::kFp8 ? DecodeAttentionKernel<T, kHeadDim, true, kIsGeneral>
                                           : DecodeAttentionKernel<T, kHeadDim, false, kIsGeneral>,
           {grid, S::kThreads, S::kSharedBytes, carveout}, args, work);
  });
}

}  // namespace baton::cuda
