#include <algorithm>

#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 256;

// The list travels as a kernel parameter, so it needs no buffer and no copy of its own.
struct CopyList {
  static constexpr int kCapacity = 192;
  BlockCopy copies[kCapacity];
};

// Grid: (layers, copies).
__global__ void __launch_bounds__(kThreads)
    CopyBlocksKernel(const KvPool pool, CopyDirection direction,
                     const __grid_constant__ CopyList list) {
  constexpr int kUnroll = 4;
  WaitForEarlierKernels();
  const BlockCopy copy = list.copies[blockIdx.y];
  char* inside = static_cast<char*>(pool.data) + pool.Offset(blockIdx.x, copy.block);
  char* outside = static_cast<char*>(copy.outside) + blockIdx.x * pool.layer_block_bytes;
  const bool inward = direction == CopyDirection::kIntoPool;
  const auto* from = reinterpret_cast<const uint4*>(inward ? outside : inside);
  auto* to = reinterpret_cast<uint4*>(inward ? inside : outside);

  const auto count = static_cast<int>(pool.layer_block_bytes / sizeof(uint4));
  for (int first = threadIdx.x; first < count; first += kUnroll * kThreads) {
    uint4 loaded[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i * kThreads < count) loaded[i] = from[first + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i * kThreads < count) to[first + i * kThreads] = loaded[i];
    }
  }
}

}  // namespace

void LoadCopyBlocksKernel() {
  cudaFuncAttributes unused;
  Check(cudaFuncGetAttributes(&unused, CopyBlocksKernel), "loading a kernel");
}

void LaunchCopyBlocks(const Stream& stream, const CopyBlocksArgs& args) {
  for (std::span<const BlockCopy> rest = args.copies; !rest.empty();) {
    const size_t count = std::min<size_t>(rest.size(), CopyList::kCapacity);
    CopyList list;
    std::copy_n(rest.begin(), count, list.copies);
    rest = rest.subspan(count);
    Launch(stream, CopyBlocksKernel, {dim3(args.pool.num_layers, count), kThreads}, args.pool,
           args.direction, list);
  }
}

}  // namespace baton::cuda
