// Each of top-k, top-p and min-p keeps the logits at or above some floor. So the stages only look
// for their floors, by selection and never by sorting, and one last pass draws from above the
// highest.
#include "kernels/cpu/sample.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/cpu/rowwise.h"
#include "kernels/cpu/sample_chain.h"
#include "kernels/cpu/targets.h"
#include "kernels/sampling_noise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sample.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

constexpr float kLargestFloat = std::numeric_limits<float>::max();

// Copies logits, making NaN the lowest value and infinity finite so that any two can be compared
// and the largest subtracted. Returns the largest.
float CopyComparable(const float* from, std::span<float> to) {
  const int size = std::ssize(to);
  Floats maximum = Splat(-kInfinity);
  for (int i = 0; i < size; i += kLanes) {
    Floats x = LoadUpTo(from + i, size - i, -kInfinity);
    x = hn::IfThenElse(hn::IsNaN(x), Splat(-kInfinity), hn::Min(x, Splat(kLargestFloat)));
    StoreUpTo(x, &to[i], size - i);
    maximum = hn::Max(maximum, x);
  }
  return hn::ReduceMax(kFloats, maximum);
}

// Calls visit(token) in order for the logits at or above `floor`, which `visit` may raise.
template <typename Visit>
HWY_INLINE void ForEachAtLeast(std::span<const float> logits, const float& floor, Visit visit) {
  const int size = std::ssize(logits);
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = LoadUpTo(&logits[i], size - i, std::numeric_limits<float>::quiet_NaN());
    uint64_t lanes = hn::BitsFromMask(kFloats, hn::Ge(x, Splat(floor)));
    for (; lanes != 0; lanes &= lanes - 1) visit(i + std::countr_zero(lanes));
  }
}

// The sum of exp(logit - reference) over the logits at or above `floor`.
double Mass(std::span<const float> logits, float reference, float floor = -kInfinity) {
  // Short float sums go into a double, or a long tail would vanish beside the best token.
  constexpr int kRun = 16 * kLanes;
  const int size = std::ssize(logits);
  double total = 0;
  for (int start = 0; start < size; start += kRun) {
    Floats sum = hn::Zero(kFloats);
    for (int i = start; i < std::min(size, start + kRun); i += kLanes) {
      const Floats x = LoadUpTo(&logits[i], size - i, -kInfinity);
      const Floats weights = SoftmaxExp(hn::Sub(x, Splat(reference)));
      sum = hn::Add(sum, hn::IfThenElseZero(hn::Ge(x, Splat(floor)), weights));
    }
    total += hn::ReduceSum(kFloats, sum);
  }
  return total;
}

// Moves the `count` largest to the front, the least of them last, and returns that one.
float SelectLargest(std::span<float> values, size_t count) {
  std::nth_element(values.begin(), values.begin() + count - 1, values.end(), std::greater<>());
  return values[count - 1];
}

// The k-th largest logit; k is at most their number.
float TopKFloor(std::span<const float> logits, size_t k) {
  // Each time that the candidates are cut back to k, fewer of the remaining logits can join them.
  const size_t capacity = 2 * k + 64;
  std::vector<float> candidates;
  float floor = -kInfinity;
  ForEachAtLeast(logits, floor, [&](int token) {
    candidates.push_back(logits[token]);
    if (candidates.size() < capacity) return;
    floor = std::nextafter(SelectLargest(candidates, k), kInfinity);
    candidates.resize(k);
  });
  return SelectLargest(candidates, k);
}

// The least of the fewest largest logits that hold `top_p` of the mass at or above `floor`.
// The largest logit is 0.
float TopPFloor(std::span<const float> logits, float floor, float top_p) {
  const double total = Mass(logits, 0, floor);
  // The tokens below this weigh too little, even all together, to be needed.
  const double negligible = std::log(0.5 * (1 - double{top_p}) * total / logits.size());
  floor = std::max(floor, static_cast<float>(negligible));
  std::vector<float> candidates;
  ForEachAtLeast(logits, floor, [&](int token) { candidates.push_back(logits[token]); });

  double missing = top_p * total;
  std::span<float> undecided = candidates;
  while (undecided.size() > 1) {
    const size_t half = undecided.size() / 2;
    SelectLargest(undecided, half);
    const double mass = Mass(undecided.first(half), 0);
    if (mass >= missing) {
      undecided = undecided.first(half);
    } else {
      missing -= mass;
      undecided = undecided.subspan(half);
    }
  }
  return undecided.front();
}

// Steps 4 and 5 of SampleArgs. `maximum` is finite.
int Draw(std::span<float> logits, float maximum, const SampleParams& params) {
  const int size = std::ssize(logits);
  for (int i = 0; i < size; i += kLanes) {
    const Floats shifted = hn::Sub(LoadUpTo(&logits[i], size - i), Splat(maximum));
    StoreUpTo(hn::Div(shifted, Splat(params.temperature)), &logits[i], size - i);
  }
  float floor = -kInfinity;
  if (params.top_k > 0 && params.top_k < size) floor = TopKFloor(logits, params.top_k);
  if (params.top_p < 1) floor = TopPFloor(logits, floor, params.top_p);
  if (params.min_p > 0) floor = std::max(floor, std::log(std::min(params.min_p, 1.0F)));
  floor = std::max(floor, kMinGumbelNoise - kMaxGumbelNoise);

  const uint64_t draw_key = DrawKey(params.seed, params.position);
  int best_token = 0;
  float best_score = kMinGumbelNoise;
  ForEachAtLeast(logits, floor, [&](int token) {
    if (logits[token] + NoiseBound(draw_key, token) <= best_score) return;
    const float score = logits[token] + GumbelNoise(draw_key, token);
    if (score <= best_score) return;
    best_score = score;
    best_token = token;
  });
  return best_token;
}

int FirstTokenAt(std::span<const float> logits, float maximum) {
  int first = 0;
  float floor = maximum;
  ForEachAtLeast(logits, floor, [&](int token) {
    if (floor == kInfinity) return;
    first = token;
    floor = kInfinity;
  });
  return first;
}

// Steps 1 and 2 of SampleArgs. Returns whether any logit may have changed.
bool Adjust(std::span<float> logits, const SampleArgs& args, const SampleParams& params) {
  for (int i = 0; i < params.num_biases; ++i) {
    const LogitBias& bias = args.biases[params.bias_start + i];
    logits[bias.token] += bias.bias;
  }
  if (params.repetition_penalty == 1 && params.frequency_penalty == 0 &&
      params.presence_penalty == 0) {
    return params.num_biases > 0;
  }
  // Has every token of the sequence, with the times that it came after the prompt.
  absl::flat_hash_map<int32_t, int> output_counts;
  for (int i = 0; i < params.position; ++i) {
    output_counts[args.token_table[params.token_start + i]] += i >= params.num_prompt_tokens;
  }
  for (const auto& [token, count] : output_counts) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
    if (count > 0) logit -= params.frequency_penalty * count + params.presence_penalty;
  }
  return true;
}

// logit - maximum - log_mass, kept apart because their sum would round away a small logprob.
struct LogSoftmax {
  float operator()(float logit) const {
    if (!(logit > -kInfinity)) return -kInfinity;
    return std::min(logit, kLargestFloat) - maximum - log_mass;
  }

  float maximum = 0;
  float log_mass = 0;
};

void WriteTopLogprobs(std::span<const float> logits, int count, LogSoftmax log_softmax,
                      SampleResult& result) {
  const float floor = TopKFloor(logits, count);
  std::vector<int> tokens;
  ForEachAtLeast(logits, floor, [&](int token) { tokens.push_back(token); });
  std::partial_sort(tokens.begin(), tokens.begin() + count, tokens.end(), [&](int a, int b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  for (int i = 0; i < count; ++i) {
    result.top_tokens[i] = tokens[i];
    result.top_logprobs[i] = log_softmax(logits[tokens[i]]);
  }
}

void SampleRow(const SampleArgs& args, int row) {
  const SampleParams& params = args.params[row];
  SampleResult& result = args.results[row];
  const float* given = RowOf(args.logits, row);
  const std::span<float> logits(args.scratch + int64_t{row} * args.logits.cols, args.logits.cols);
  float maximum = CopyComparable(given, logits);

  LogSoftmax log_softmax{.maximum = maximum};
  if (params.num_logprobs >= 0) log_softmax.log_mass = std::log(Mass(logits, maximum));
  if (params.num_logprobs > 0) {
    WriteTopLogprobs(logits, std::min(params.num_logprobs, args.logits.cols), log_softmax, result);
  }

  if (params.source == TokenSource::kTable) {
    result.token = args.token_table[params.token_start + params.position];
  } else {
    if (Adjust(logits, args, params)) maximum = CopyComparable(logits.data(), logits);
    const bool greedy = params.temperature == 0 || maximum == -kInfinity;
    result.token = greedy ? FirstTokenAt(logits, maximum) : Draw(logits, maximum, params);
  }
  result.logprob = log_softmax(given[result.token]);
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

HWY_EXPORT(SampleRow);

}  // namespace

void Sample(const SampleArgs& args, ThreadPool& pool) {
  RunChains(args, pool);
  pool.ParallelFor(args.logits.rows,
                   [&](int row, int /*thread*/) { HWY_DYNAMIC_DISPATCH(SampleRow)(args, row); });
  // Afterwards, since the rows of a draft are of one sequence, and read each other's positions.
  for (int row = 0; row < args.logits.rows; ++row) {
    const SampleParams& params = args.params[row];
    args.token_table[params.token_start + params.position] = args.results[row].token;
  }
}

}  // namespace baton::cpu
#endif
