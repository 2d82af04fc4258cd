#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/fp8_rows.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/latent/launchers.h"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

constexpr int kThreads = 128;
// Of each split; together a third of an H100's L2.
constexpr int kPrefetchedBlocks = 4;

// A lane holds one vector from each half of what it normalises or rotates.
constexpr int kHalfLatent = kLatentDim / 2;
constexpr int kHalfRotary = kRotaryDim / 2;
constexpr int kLanesPerHead = kHalfRotary / kVectorSize;
static_assert(kHalfLatent == kWarpSize * kVectorSize);

// Only Hopper can ask for so many bytes at once.
__device__ void PrefetchToL2([[maybe_unused]] const void* address,
                             [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

template <typename T>
__device__ void StoreInCache(const KvCache& cache, int slot, int col, const Floats& x) {
  if (slot < 0) return;
  const int64_t offset = int64_t{slot} * kEntryDim + col;
  if (cache.dtype == DType::kFp8) {
    StoreE4M3(static_cast<uint8_t*>(cache.data) + offset, x);
  } else {
    StoreVector(static_cast<T*>(cache.data) + offset, x);
  }
}

__device__ void PrefetchSplits(const LatentAttentionArgs& args,
                               std::span<const DecodeSplit> splits) {
  const size_t index = LaneIndex() * gridDim.x + blockIdx.x;
  if (index / kPrefetchedBlocks >= splits.size()) return;
  const DecodeSplit split = splits.data()[index / kPrefetchedBlocks];
  if (split.count == 0) return;
  const int block =
      split.index * CeilDiv(split.seq_len, split.count * kBlockSize) + index % kPrefetchedBlocks;
  if (block * kBlockSize >= split.seq_len) return;
  const size_t bytes = args.cache.block_bytes();
  PrefetchToL2(static_cast<const char*>(args.cache.data) +
                   args.batch.block_tables[split.block_table_start + block] * bytes,
               bytes);
}

// One block per token. Its first warp normalises the latent, the next rotate, and one more
// prefetches.
template <typename T>
__global__ void __launch_bounds__(kThreads + kWarpSize)
    LatentStoreKernel(const LatentAttentionArgs args, const Matrix absorbed,
                      std::span<const DecodeSplit> splits) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  if (threadIdx.x >= kThreads) return PrefetchSplits(args, splits);
  const int token = blockIdx.x;
  const int slot = args.batch.slots[token];
  const T* latent = Row<T>(args.latents, token) + args.latent_col;
  if (WarpIndex() == 0) {
    const int col = LaneIndex() * kVectorSize;
    const Floats low = LoadVector(latent + col);
    const Floats high = LoadVector(latent + kHalfLatent + col);
    const Floats low_gain = LoadVector(args.latent_gain + col);
    const Floats high_gain = LoadVector(args.latent_gain + kHalfLatent + col);
    const float squares = WarpReduce(Sum(low * low) + Sum(high * high), Plus{});
    const float scale = rsqrtf(squares / kLatentDim + args.epsilon);
    StoreInCache<T>(args.cache, slot, col, low * scale * low_gain);
    StoreInCache<T>(args.cache, slot, kHalfLatent + col, high * scale * high_gain);
    return;
  }

  const LatentShape& shape = args.shape;
  const int col = threadIdx.x % kLanesPerHead * kVectorSize;
  const float* angles = args.cos_sin + int64_t{args.batch.positions[token]} * kRotaryDim + col;
  const Floats cos = LoadVector(angles);
  const Floats sin = LoadVector(angles + kHalfRotary);
  // The key counts as one more head.
  for (int head = (threadIdx.x - kWarpSize) / kLanesPerHead; head <= shape.num_heads;
       head += (kThreads - kWarpSize) / kLanesPerHead) {
    const bool is_key = head == shape.num_heads;
    const T* source =
        is_key ? latent + kLatentDim
               : Row<T>(args.queries, token) + head * (shape.key_dim + kRotaryDim) + shape.key_dim;
    const Floats x = LoadVector(source + col);
    const Floats y = LoadVector(source + kHalfRotary + col);
    const Floats low = x * cos + y * sin * -1.0F;
    const Floats high = y * cos + x * sin;
    if (is_key) {
      StoreInCache<T>(args.cache, slot, kLatentDim + col, low);
      StoreInCache<T>(args.cache, slot, kLatentDim + kHalfRotary + col, high);
    } else {
      T* query = Row<T>(absorbed, token) + head * kEntryDim + kLatentDim + col;
      StoreVector(query, low);
      StoreVector(query + kHalfRotary, high);
    }
  }
}

}  // namespace

void LaunchLatentStore(const Stream& stream, const LatentAttentionArgs& args,
                       const Matrix& absorbed, std::span<const DecodeSplit> splits) {
  WithElementType(absorbed.dtype, [&]<typename T>(T) {
    Launch(stream, LatentStoreKernel<T>, {dim3(absorbed.rows), kThreads + kWarpSize}, args,
           absorbed, splits);
  });
}

}  // namespace baton::cuda
