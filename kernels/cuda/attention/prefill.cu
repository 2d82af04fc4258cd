// Causal paged attention for sequences with any number of queries, on Ampere and later.
//
// A block takes one tile of one KV head, 16 rows per warp. The warps copy each step's keys and
// values together, one step ahead of the tensor cores.
#include "kernels/cuda/attention/fp8_tile.cuh"
#include "kernels/cuda/attention/prefill_rows.cuh"
#include "kernels/cuda/attention/variants.cuh"
#include "kernels/cuda/attention/work.h"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

constexpr int kWarps = kPrefillRows / 16;

template <int kHeadDim>
struct Shape {
  // At head size 256 the output alone takes half of a thread's registers.
  static constexpr int kKeys = kHeadDim == 256 ? 32 : 64;
  static constexpr int kTileBytes = kBlockSize * kHeadDim * 2;
  static constexpr int kBlocksPerStep = kKeys / kBlockSize;
  // A stage is a step's key tiles, then its value tiles.
  static constexpr int kStageBytes = 2 * kBlocksPerStep * kTileBytes;
  // Two stages. Queries and outputs borrow them before and after.
  static constexpr int kSharedBytes = 2 * kStageBytes;
  // With an FP8 cache, one step's codes follow them.
  static constexpr int kFp8Bytes = kStageBytes / 2;
  static_assert(2 * kBlocksPerStep <= kWarps && kWarps * kTileBytes <= kSharedBytes);
};

// Grid: KV heads * tiles.
template <typename T, int kHeadDim, bool kIsGeneral>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    PrefillAttentionKernel(const AttentionArgs args, const AttentionWork work) {
  using S = Shape<kHeadDim>;
  using Rows = PrefillRows<T, kHeadDim, kIsGeneral>;
  extern __shared__ __align__(128) char shared[];
  LetNextKernelStart();
  WaitForEarlierKernels();
  const PrefillTile tile = work.tiles[blockIdx.x / args.cache.num_kv_heads];
  if (tile.query_len == 0) return;
  const int kv_head = blockIdx.x % args.cache.num_kv_heads;
  const int warp = WarpIndex();
  const int head_dim = kIsGeneral ? args.cache.head_dim : kHeadDim;
  const Rows rows(tile, work, kv_head, warp, head_dim);
  char* staging = shared + warp * Rows::kBytes;

  WarpAttention<T, kHeadDim> attention(args.scale * kLog2E);
  rows.CopyQueries(args.qkv, staging);
  CommitCopies();
  WaitForCopies<0>();
  __syncwarp();
  attention.LoadQueries(SharedAddress(staging));
  __syncthreads();

  const KeySteps<S::kKeys> steps(tile, work, args.sliding_window);
  const auto stage_of = [&](int first_key) {
    return shared + first_key / S::kKeys % 2 * S::kStageBytes;
  };
  // Each warp copies one tile of the stage.
  const bool has_tile = warp < 2 * S::kBlocksPerStep;
  const bool is_fp8 = args.cache.dtype == DType::kFp8;
  char* codes = shared + S::kSharedBytes + warp * Fp8Tile<kHeadDim>::kBytes;
  const auto start_copy = [&](int first_key) {
    if (!has_tile || first_key >= steps.end) return;
    const int key = first_key + warp % S::kBlocksPerStep * kBlockSize;
    const int block =
        key < steps.end ? args.batch.block_tables[tile.block_table_start + key / kBlockSize] : 0;
    const int64_t offset = warp < S::kBlocksPerStep ? args.cache.KeyOffset(block, kv_head)
                                                    : args.cache.ValueOffset(block, kv_head);
    if (is_fp8) {
      Fp8Tile<kHeadDim>::template Stage<kIsGeneral>(codes, args.cache, offset, steps.end - key);
    } else {
      SharedTile<kHeadDim>::CopyKvTile(SharedAddress(stage_of(first_key)) + warp * S::kTileBytes,
                                       static_cast<const T*>(args.cache.data) + offset,
                                       steps.end - key, head_dim);
    }
    CommitCopies();
  };

  const VisibleKeys visible = rows.Visible(args.sliding_window);
  start_copy(steps.begin);
  for (int first_key = steps.begin; first_key < steps.end; first_key += S::kKeys) {
    WaitForCopies<0>();
    if (is_fp8 && has_tile) {
      Fp8Tile<kHeadDim>::template Widen<T>(
          codes, stage_of(first_key) + warp * S::kTileBytes,
          [](int row, int chunk) { return SharedTile<kHeadDim>::Offset(row, chunk); });
    }
    __syncthreads();  // This stage is full, and every warp has left the other.
    start_copy(first_key + S::kKeys);
    const uint32_t stage = SharedAddress(stage_of(first_key));
    attention.template Attend<S::kKeys>(stage, stage + S::kStageBytes / 2, [&](auto& scores) {
      if constexpr (kIsGeneral) CapScores(scores, args.scale, args.softcap);
      if (steps.NeedsMask(first_key)) visible.Mask(scores, first_key);
    });
  }
  __syncthreads();
  rows.WriteOutput(attention, args.out, staging);
}

}  // namespace

void LaunchPrefillAttention(const Stream& stream, const AttentionArgs& args,
                            const AttentionWork& work) {
  const dim3 grid(args.cache.num_kv_heads * work.MaxTiles(args.batch));
  WithVariant(args, [&]<typename T, int kHeadDim, bool kIsGeneral>() {
    using S = Shape<kHeadDim>;
    const int shared_bytes = S::kSharedBytes + (args.cache.dtype == DType::kFp8 ? S::kFp8Bytes : 0);
    Launch(stream, PrefillAttentionKernel<T, kHeadDim, kIsGeneral>,
           {grid, kWarps * kWarpSize, shared_bytes, kLargestCarveout}, args, work);
  });
}

}  // namespace baton::cuda
