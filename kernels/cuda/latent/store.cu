#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/fp8_rows.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/latent/launchers.h"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

constexpr int kThreads = 128;

// A lane holds one vector from each half of what it normalises or rotates.
constexpr int kHalfLatent = kLatentDim / 2;
constexpr int kHalfRotary = kRotaryDim / 2;
constexpr int kLanesPerHead = kHalfRotary / kVectorSize;
static_assert(kHalfLatent == kWarpSize * kVectorSize);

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

// One block per token. Its first warp normalises the latent, and the others rotate.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    LatentStoreKernel(const LatentAttentionArgs args, const Matrix absorbed) {
  LetNextKernelStart();
  WaitForEarlierKernels();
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
                       const Matrix& absorbed) {
  WithElementType(absorbed.dtype, [&]<typename T>(T) {
    Launch(stream, LatentStoreKernel<T>, {dim3(absorbed.rows), kThreads}, args, absorbed);
  });
}

}  // namespace baton::cuda
