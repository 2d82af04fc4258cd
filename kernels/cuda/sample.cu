// Sampling, one block per row and without a sort: each truncation is a threshold on the logit,
// found by radix selection, and the draw is an arg-max over noisy logits.
#include <cmath>

#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/select.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/sampling_noise.h"

namespace baton::cuda {
namespace {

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
    const int owner = static_cast<uint32_t>(TokenOf(best)) % kRowThreads;
    Candidate next = 0;
    for (int token = owner + threadIdx.x * kRowThreads; token < logits.size;
         token += kRowThreads * kRowThreads) {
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

  for (int token = threadIdx.x; token < logits.size; token += kRowThreads) tallies[token] = 0;
  __syncthreads();
  for (int i = threadIdx.x; has_penalties && i < params.position; i += kRowThreads) {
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
  for (int i = threadIdx.x; i < params.num_biases; i += kRowThreads) {
    atomicXor(tallies + biases[i].token, -1);
  }
  __syncthreads();
  logits.ForEach([&](int token, float logit) {
    const int tally = __ldcg(tallies + token);
    if (tally >= 0) tallies[token] = __float_as_int(penalize(logit, tally));
  });
  __syncthreads();
  for (int i = threadIdx.x; i < params.num_biases; i += kRowThreads) {
    const auto [token, bias] = biases[i];
    tallies[token] = __float_as_int(penalize(logits[token] + bias, ~__ldcg(tallies + token)));
  }
  __syncthreads();
  return {scratch, logits.size};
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

__global__ void __launch_bounds__(kRowThreads, 1) SampleKernel(const SampleArgs args) {
  WaitForEarlierKernels();
  const SampleParams params = args.params[blockIdx.x];
  SampleResult& result = args.results[blockIdx.x];
  const Logits logits = {Row<float>(args.logits, blockIdx.x), args.logits.cols};

  int32_t& in_table = args.token_table[params.token_start + params.position];
  const bool draws = params.source == TokenSource::kDraw;
  const int token = draws ? Draw(Adjust(logits, params, args), params) : in_table;
  if (threadIdx.x == 0) {
    result.token = token;
    if (draws) in_table = token;
  }
  if (params.num_logprobs >= 0) {
    const float log_sum = ReportLogprobs(logits, params.num_logprobs, result);
    if (threadIdx.x == 0) result.logprob = logits[token] - log_sum;
  }
}

}  // namespace

void LaunchSample(const Stream& stream, const SampleArgs& args) {
  LaunchSampleChains(stream, args);
  Launch(stream, SampleKernel, {dim3(args.logits.rows), kRowThreads}, args);
}

}  // namespace baton::cuda
