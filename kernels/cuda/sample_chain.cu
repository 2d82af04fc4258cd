// The chains of the Sample op, with a block as the team of each.
#include <algorithm>
#include <span>

#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/select.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/samplers/chain.h"

namespace baton::cuda {
namespace {

using samplers::ScoredToken;

constexpr int kWarps = kRowThreads / kWarpSize;

// One pass of a radix sort, by the byte of the keys at `shift`. It is stable, and leaves out the
// values at minus infinity. Each warp takes one stretch of `from`. Returns how many it wrote.
__device__ int SortByByte(const float* from, int size, int shift, float* to) {
  constexpr int kDigits = 256;
  // A further digit is for what is left out, and also keeps a column's words in different banks.
  __shared__ uint32_t offsets[kWarps][kDigits + 1];
  uint32_t* own = offsets[WarpIndex()];
  const int stretch = (size + kRowThreads - 1) / kRowThreads * kWarpSize;
  const int first = WarpIndex() * stretch + LaneIndex();
  const auto load = [&](int step) { return first + step < size ? from[first + step] : -INFINITY; };
  const auto digit_of = [&](float value) {
    return value > -INFINITY ? (~OrderedBits(value) >> shift) % kDigits : kDigits;
  };

  __syncthreads();  // `from` is written, and the last pass has finished with `offsets`.
  for (int digit = LaneIndex(); digit < kDigits; digit += kWarpSize) own[digit] = 0;
  __syncwarp();
#pragma unroll 8
  for (int step = 0; step < stretch; step += kWarpSize) {
    const uint32_t digit = digit_of(load(step));
    if (digit < kDigits) atomicAdd(own + digit, 1);
  }
  __syncthreads();

  // The counts become offsets, in the order of digit and then warp.
  constexpr int kThreadsPerDigit = kRowThreads / kDigits;
  constexpr int kWarpsPerThread = kWarps / kThreadsPerDigit;
  const int column = threadIdx.x / kThreadsPerDigit;
  const int first_warp = threadIdx.x % kThreadsPerDigit * kWarpsPerThread;
  uint32_t count = 0;
  for (int i = 0; i < kWarpsPerThread; ++i) count += offsets[first_warp + i][column];
  uint32_t offset = BlockPrefixSum(count) - count;
  for (int i = 0; i < kWarpsPerThread; ++i) {
    const uint32_t here = offsets[first_warp + i][column];
    offsets[first_warp + i][column] = offset;
    offset += here;
  }
  const int total = BlockReduce(count, Plus{});

  float next = load(0);
  for (int step = 0; step < stretch; step += kWarpSize) {
    const float value = next;
    next = load(step + kWarpSize);
    const uint32_t digit = digit_of(value);
    if (__all_sync(kAllLanes, digit == kDigits)) continue;
    const uint32_t peers = __match_any_sync(kAllLanes, digit);
    const int place = __popc(peers & ((1U << LaneIndex()) - 1));
    if (digit < kDigits) to[own[digit] + place] = value;
    __syncwarp();
    if (digit < kDigits && place == 0) own[digit] += __popc(peers);
    __syncwarp();
  }
  return total;
}

struct Block {
  __device__ static int rank() { return threadIdx.x; }
  __device__ static int size() { return kRowThreads; }
  __device__ static void Sync() { __syncthreads(); }
  __device__ static double Sum(double value) { return BlockReduce(value, Plus{}); }
  __device__ static double SumBefore(double value) { return BlockPrefixSum(value) - value; }
  __device__ static void Add(int* to, int value) { atomicAdd(to, value); }
  __device__ static void Raise(int* to, int value) { atomicMax(to, value); }
  __device__ static int Take(int* from) { return atomicExch(from, 0); }

  __device__ static ScoredToken Best(ScoredToken own) {
    const Candidate best = BlockReduce(MakeCandidate(own.score, own.token), Max{});
    return {ScoreOf(best), TokenOf(best)};
  }

  template <typename Body>
  __device__ static void ForEach(std::span<const float> values, Body body) {
    AsLogits(values).ForEach([&](int index, float value) {
      if (value > -INFINITY) body(index, value);
    });
  }

  __device__ static float KthLargest(std::span<const float> values, int k) {
    return FindThreshold(
        AsLogits(values), [](float value) { return value > -INFINITY ? 1U : 0U; },
        [&](uint32_t) { return k; });
  }

  template <typename KeyOf, typename MassOf>
  __device__ static float KeyAtMass(std::span<const float> values, KeyOf key_of, MassOf mass_of,
                                    double share) {
    return FindThreshold(
        AsLogits(values), [&](float value) { return __float2uint_rn(mass_of(value) * 0x1p31F); },
        [&](uint32_t total) { return max(1U, __double2uint_ru(share * total)); }, key_of);
  }

  __device__ static std::span<const float> SortDescending(std::span<const float> values,
                                                          float* room) {
    const float* from = values.data();
    auto count = static_cast<int>(values.size());
#pragma unroll 1
    for (int pass = 0; pass < 4; ++pass) {
      float* to = room + pass % 2 * values.size();
      count = SortByByte(from, count, 8 * pass, to);
      from = to;
    }
    __syncthreads();
    return {from, static_cast<size_t>(count)};
  }

  __device__ static Logits AsLogits(std::span<const float> values) {
    return {values.data(), static_cast<int>(values.size())};
  }
};

__global__ void __launch_bounds__(kRowThreads, 1) ChainKernel(const SampleArgs args) {
  WaitForEarlierKernels();
  float* scratch = args.scratch + int64_t{blockIdx.x} * kChainScratchRows * args.logits.cols;
  for (int index = blockIdx.x; index < args.chains.count; index += gridDim.x) {
    const ChainParams& chain = args.chains.params[index];
    RunChain(Block{}, args, chain, scratch);
    if (threadIdx.x != 0) continue;
    const SampleParams& params = args.params[chain.row];
    args.token_table[params.token_start + params.position] = args.results[chain.row].token;
  }
}

}  // namespace

void LaunchSampleChains(const Stream& stream, const SampleArgs& args) {
  const int num_blocks = std::min(args.chains.count, args.chains.num_at_once);
  if (num_blocks > 0) Launch(stream, ChainKernel, {dim3(num_blocks), kRowThreads}, args);
}

}  // namespace baton::cuda
