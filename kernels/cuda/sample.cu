// Sampling, one block per row and without a sort: each truncation is a threshold on the logit,
// found by radix selection, and the draw is an arg-max over noisy logits.
#include <cmath>

#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/sampling_noise.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 1024;

// An unsigned integer that orders as the float does.
__device__ uint32_t OrderedBits(float value) {
  const uint32_t bits = __float_as_uint(value);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

__device__ float FromOrderedBits(uint32_t bits) {
  return __uint_as_float((bits >> 31) != 0 ? bits & 0x7FFFFFFF : ~bits);
}

// A scored token as one integer. Larger is better: a higher score, then a lower id. 0 is none.
using Candidate = unsigned long long;

__device__ Candidate MakeCandidate(float score, int token) {
  return Candidate{OrderedBits(score)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ float ScoreOf(Candidate candidate) { return FromOrderedBits(candidate >> 32); }
__device__ int TokenOf(Candidate candidate) { return ~static_cast<uint32_t>(candidate); }

// One row of logits. Thread t owns the tokens t, t + kThreads, ...
struct Logits {
  // NaN reads as minus infinity, and -0 as 0, so that logits are totally ordered.
  __device__ static float Clean(float logit) { return fmaxf(logit, -INFINITY) + 0.0F; }

  __device__ float operator[](int token) const { return Clean(data[token]); }

  // Calls body(token, logit) for this thread's tokens, with many loads in flight.
  template <typename Body>
  __device__ void ForEach(Body body) const {
    constexpr int kUnroll = 16;
    for (int first = threadIdx.x; first < size; first += kUnroll * kThreads) {
      float loaded[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        loaded[i] = first + i * kThreads < size ? data[first + i * kThreads] : 0;
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (first + i * kThreads < size) body(first + i * kThreads, Clean(loaded[i]));
      }
    }
  }

  // The best of this thread's tokens.
  __device__ Candidate OwnBest() const {
    float best = -INFINITY;
    int best_token = threadIdx.x;
    ForEach([&](int token, float logit) {
      if (logit > best) {
        best = logit;
        best_token = token;
      }
    });
    return best_token < size ? MakeCandidate(best, best_token) : 0;
  }

  const float* data;
  int size;
};

// Writes the top logprobs, and returns the logarithm of the softmax's denominator.
__device__ float ReportLogprobs(const Logits& logits, int count, SampleResult& result) {
  Candidate own_best = logits.OwnBest();
  Candidate best = BlockReduce(own_best, Max{});
  const float max_logit = ScoreOf(best);
  float sum = 0;
  logits.ForEach([&](int, float logit) { sum += __expf(logit - max_logit); });
  const float log_sum = max_logit + logf(BlockReduce(sum, Plus{}));

  for (int rank = 0; rank < count; ++rank) {
    if (threadIdx.x == 0) {
      result.top_tokens[rank] = best == 0 ? 0 : TokenOf(best);
      result.top_logprobs[rank] = best == 0 ? -INFINITY : ScoreOf(best) - log_sum;
    }
    // Only the winner's thread needs a new best, and the whole block looks for it.
    const int owner = static_cast<uint32_t>(TokenOf(best)) % kThreads;
    Candidate next = 0;
    for (int token = owner + threadIdx.x * kThreads; token < logits.size;
         token += kThreads * kThreads) {
      const Candidate candidate = MakeCandidate(logits[token], token);
      if (candidate < best) next = max(next, candidate);
    }
    next = BlockReduce(next, Max{});
    if (threadIdx.x == owner) own_best = next;
    best = BlockReduce(own_best, Max{});
  }
  return log_sum;
}

// The logits after bias and penalties: `logits` itself, or a changed copy in `scratch`.
__device__ Logits Adjust(const Logits& logits, const SampleParams& params, const SampleArgs& args) {
  const bool has_penalties = params.repetition_penalty != 1 || params.frequency_penalty != 0 ||
                             params.presence_penalty != 0;
  if (!has_penalties && params.num_biases == 0) return logits;

  // A scratch word is first a tally: twice the token's count in the output, plus 1 if it is in
  // the prompt. Then it becomes the adjusted logit.
  float* scratch = args.scratch + static_cast<int64_t>(blockIdx.x) * logits.size;
  int* tallies = reinterpret_cast<int*>(scratch);
  const auto penalize = [&](float logit, int tally) {
    if (tally == 0) return logit;
    logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
    const int count = tally / 2;
    return count == 0 ? logit : logit - params.frequency_penalty * count - params.presence_penalty;
  };

  for (int token = threadIdx.x; token < logits.size; token += kThreads) tallies[token] = 0;
  __syncthreads();
  for (int i = threadIdx.x; has_penalties && i < params.position; i += kThreads) {
    int* tally = tallies + args.token_table[params.token_start + i];
    if (i < params.num_prompt_tokens) {
      atomicOr(tally, 1);
    } else {
      atomicAdd(tally, 2);
    }
  }
  __syncthreads();

  // Biased tokens need their tally too. Flipping its bits makes the pass over all tokens skip them.
  const LogitBias* biases = args.biases + params.bias_start;
  for (int i = threadIdx.x; i < params.num_biases; i += kThreads) {
    atomicXor(tallies + biases[i].token, -1);
  }
  __syncthreads();
  logits.ForEach([&](int token, float logit) {
    const int tally = __ldcg(tallies + token);
    if (tally >= 0) tallies[token] = __float_as_int(penalize(logit, tally));
  });
  __syncthreads();
  for (int i = threadIdx.x; i < params.num_biases; i += kThreads) {
    const auto [token, bias] = biases[i];
    tallies[token] = __float_as_int(penalize(logits[token] + bias, ~__ldcg(tallies + token)));
  }
  __syncthreads();
  return {scratch, logits.size};
}

// The sum of `value` over this thread and those before it.
__device__ uint32_t BlockPrefixSum(uint32_t value) {
  __shared__ uint32_t per_warp[kWarpSize];
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (LaneIndex() >= distance) value += earlier;
  }
  if (LaneIndex() == kWarpSize - 1) per_warp[WarpIndex()] = value;
  __syncthreads();
  return value + WarpReduce(LaneIndex() < WarpIndex() ? per_warp[LaneIndex()] : 0U, Plus{});
}

// The largest logit such that it and all larger ones weigh at least target_of(total weight), which
// is between 1 and the total. Settles 11 bits of the answer per pass. The weights are integers, so
// the order of the atomic additions cannot change the result.
template <typename WeightOf, typename TargetOf>
__device__ float FindThreshold(const Logits& logits, WeightOf weight_of, TargetOf target_of) {
  constexpr uint32_t kBins = 2 * kThreads;
  __shared__ uint32_t histogram[kBins];
  __shared__ uint2 found;  // The bin, and the weight still missing when it is reached.

  // Keys are inverted, so that they grow as logits fall.
  uint32_t prefix = 0;
  uint32_t settled = 0;
  uint32_t target = 0;
#pragma unroll 1
  for (int pass = 0; pass < 3; ++pass) {
    const int shift = pass == 2 ? 0 : 21 - 11 * pass;
    const uint32_t first_bin = 2 * threadIdx.x;
    histogram[first_bin] = 0;
    histogram[first_bin + 1] = 0;
    __syncthreads();
    logits.ForEach([&](int, float logit) {
      const uint32_t key = ~OrderedBits(logit);
      if ((key & settled) != prefix) return;
      const uint32_t weight = weight_of(logit);
      if (weight != 0) atomicAdd(&histogram[(key >> shift) % kBins], weight);
    });
    __syncthreads();

    const uint32_t first = histogram[first_bin];
    const uint32_t both = first + histogram[first_bin + 1];
    if (pass == 0) target = target_of(BlockReduce(both, Plus{}));
    const uint32_t before = BlockPrefixSum(both) - both;
    if (before < target && target <= before + both) {
      found = target <= before + first ? uint2{first_bin, target - before}
                                       : uint2{first_bin + 1, target - before - first};
    }
    __syncthreads();
    prefix |= found.x << shift;
    settled |= (kBins - 1) << shift;
    target = found.y;
  }
  return FromOrderedBits(~prefix);
}

__device__ int Draw(const Logits& logits, const SampleParams& params) {
  const Candidate best = BlockReduce(logits.OwnBest(), Max{});
  const float max_logit = ScoreOf(best);
  if (params.temperature == 0 || !isfinite(max_logit)) return TokenOf(best);
  const float inverse_temperature = 1 / params.temperature;
  const auto scaled = [&](float logit) { return (logit - max_logit) * inverse_temperature; };

  float threshold = -INFINITY;
  if (params.top_k > 0 && params.top_k < logits.size) {
    threshold =
        FindThreshold(logits, [](float) { return 1U; }, [&](uint32_t) { return params.top_k; });
  }
  if (params.top_p < 1) {
    const auto mass = [&](float logit) { return logit >= threshold ? __expf(scaled(logit)) : 0; };
    float sum = 0;
    logits.ForEach([&](int, float logit) { sum += mass(logit); });
    const float to_fixed_point = 0x1p31F / BlockReduce(sum, Plus{});
    threshold = FindThreshold(
        logits, [&](float logit) { return __float2uint_rn(mass(logit) * to_fixed_point); },
        [&](uint32_t total) { return max(1U, __double2uint_ru(double{params.top_p} * total)); });
  }

  const float cut = fmaxf(logf(params.min_p), kMinGumbelNoise - kMaxGumbelNoise);
  const uint64_t draw_key = DrawKey(params.seed, params.position);
  Candidate winner = 0;
  logits.ForEach([&](int token, float logit) {
    if (logit < threshold || scaled(logit) < cut) return;
    winner = max(winner, MakeCandidate(scaled(logit) + GumbelNoise(draw_key, token), token));
  });
  return TokenOf(BlockReduce(winner, Max{}));
}

__global__ void __launch_bounds__(kThreads, 1) SampleKernel(const SampleArgs args) {
  WaitForEarlierKernels();
  const SampleParams params = args.params[blockIdx.x];
  SampleResult& result = args.results[blockIdx.x];
  const Logits logits = {Row<float>(args.logits, blockIdx.x), args.logits.cols};

  const int token = Draw(Adjust(logits, params, args), params);
  if (threadIdx.x == 0) {
    result.token = token;
    args.token_table[params.token_start + params.position] = token;
  }
  if (params.num_logprobs >= 0) {
    const float log_sum = ReportLogprobs(logits, params.num_logprobs, result);
    if (threadIdx.x == 0) result.logprob = logits[token] - log_sum;
  }
}

}  // namespace

void LaunchSample(const Stream& stream, const SampleArgs& args) {
  Launch(stream, SampleKernel, {dim3(args.logits.rows), kThreads}, args);
}

}  // namespace baton::cuda
