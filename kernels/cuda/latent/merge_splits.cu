// A split's result is as large as 28 tokens of the cache, and one sequence may have 200. So they
// are merged by a kernel of their own, and not by the last block to finish.
#include "kernels/cuda/attention/merge.cuh"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/latent/launchers.h"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

// A team has a thread for every four columns.
constexpr int kTeamThreads = kLatentDim / 4;

// Grid: (decode sequences, heads). The teams take the splits in turn, kBatch at a time.
template <typename T, int kTeams, int kBatch>
__global__ void __launch_bounds__(kTeams* kTeamThreads)
    MergeSplitsKernel(const AbsorbedAttentionArgs args) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  const SplitResults splits = args.split_results[blockIdx.x];
  if (splits.count == 1) return;
  const AttentionWork& work = args.work;
  const int head = blockIdx.y;
  const int team = threadIdx.x / kTeamThreads;
  const int quad = threadIdx.x % kTeamThreads;
  Partial merged = Merge<kBatch>(CeilDiv(splits.count - team, kTeams), [&](int turn) {
    const int row = (splits.first_partial + turn * kTeams + team) * work.group_size + head;
    const auto* outputs = reinterpret_cast<const float4*>(work.partial_outputs);
    return Partial{outputs[row * kTeamThreads + quad], work.partial_weights[row]};
  });
  if constexpr (kTeams > 1) {
    __shared__ Partial by_team[kTeams][kTeamThreads];
    by_team[team][quad] = merged;
    __syncthreads();
    if (team > 0) return;
    merged = Merge<kTeams>(kTeams, [&](int other) { return by_team[other][quad]; });
  }
  const float4 y = merged.output;
  T* out = Row<T>(args.absorbed, blockIdx.x) + head * kEntryDim + 4 * quad;
  *reinterpret_cast<uint2*>(out) = {PackPair<T>(y.x, y.y), PackPair<T>(y.z, y.w)};
}

}  // namespace

void LaunchMergeSplits(const Stream& stream, const AbsorbedAttentionArgs& args) {
  const dim3 grid(args.batch.num_decode_seqs, args.work.group_size);
  // The fewer the sequences, the more splits each has.
  const bool has_many_splits = args.work.target_splits > 16 * args.batch.num_decode_seqs;
  WithElementType(args.absorbed.dtype, [&]<typename T>(T) {
    if (has_many_splits) {
      Launch(stream, MergeSplitsKernel<T, 4, 8>, {grid, 4 * kTeamThreads, 0, kLargestCarveout},
             args);
    } else {
      Launch(stream, MergeSplitsKernel<T, 1, 4>, {grid, kTeamThreads, 0, kLargestCarveout}, args);
    }
  });
}

}  // namespace baton::cuda
