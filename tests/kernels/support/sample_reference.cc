#include "tests/kernels/support/sample_reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/sampling_noise.h"

namespace baton {
namespace {

constexpr double kCutSlack = 1e-4;
constexpr double kScoreSlack = 1e-4;
constexpr double kLogprobSlack = 5e-5;

std::vector<double> AdjustedLogits(const SampleRow& row) {
  const SampleParams& params = row.params;
  std::vector<double> logits(row.logits.begin(), row.logits.end());
  for (const LogitBias& bias : row.biases) logits[bias.token] += bias.bias;

  std::set<int> seen(row.prompt.begin(), row.prompt.end());
  seen.insert(row.output.begin(), row.output.end());
  for (const int token : seen) {
    logits[token] *=
        logits[token] > 0 ? 1.0 / params.repetition_penalty : params.repetition_penalty;
  }
  std::map<int, double> counts;
  for (const int token : row.output) ++counts[token];
  for (const auto& [token, count] : counts) {
    logits[token] -= count * params.frequency_penalty + params.presence_penalty;
  }
  return logits;
}

// The least logit that is kept. `sorted` is descending, tempered, and starts with 0.
// A positive `slack` keeps a little more and a negative one a little less.
double LeastKept(std::vector<double> sorted, const SampleParams& params, double slack) {
  const auto drop_below = [&](double floor) {
    while (sorted.size() > 1 && sorted.back() < floor) sorted.pop_back();
  };
  if (params.top_k > 0 && params.top_k < std::ssize(sorted)) drop_below(sorted[params.top_k - 1]);
  if (params.top_p < 1) {
    std::vector<double> masses(sorted.size());
    double mass = 0;
    for (size_t i = 0; i < sorted.size(); ++i) masses[i] = mass += std::exp(sorted[i]);
    const double target = std::min(params.top_p * (1 + slack), 1.0) * mass;
    drop_below(sorted[std::ranges::lower_bound(masses, target) - masses.begin()]);
  }
  if (params.min_p > 0) drop_below(std::log(params.min_p * (1 - slack)));
  return sorted.back();
}

absl::Status CheckToken(const SampleRow& row, int token) {
  std::vector<double> logits = AdjustedLogits(row);
  const int greedy = std::ranges::max_element(logits) - logits.begin();
  if (row.params.temperature == 0) {
    if (token == greedy) return absl::OkStatus();
    return absl::InternalError(absl::StrFormat("took token %d (logit %g), not %d (logit %g)", token,
                                               logits[token], greedy, logits[greedy]));
  }

  const double maximum = logits[greedy];
  for (double& logit : logits) logit = (logit - maximum) / row.params.temperature;
  std::vector<double> sorted = logits;
  if (row.params.top_k > 0 || row.params.top_p < 1 || row.params.min_p > 0) {
    std::ranges::sort(sorted, std::greater<>());
  } else {
    sorted = {0, -std::numeric_limits<double>::infinity()};
  }
  const double surely_kept = LeastKept(sorted, row.params, -kCutSlack);
  const double maybe_kept = LeastKept(sorted, row.params, kCutSlack);

  const uint64_t draw_key = DrawKey(row.params.seed, row.position());
  const auto score = [&](int id) { return logits[id] + GumbelNoise(draw_key, id); };
  int best = greedy;
  double best_score = score(best);
  for (int id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] < surely_kept || score(id) <= best_score) continue;
    best = id;
    best_score = score(id);
  }
  if (logits[token] >= maybe_kept && score(token) >= best_score - kScoreSlack) {
    return absl::OkStatus();
  }
  return absl::InternalError(absl::StrFormat(
      "drew token %d (tempered logit %g, score %g), not %d (%g, %g); the cut is at %g", token,
      logits[token], score(token), best, logits[best], best_score, maybe_kept));
}

absl::Status CheckLogprobs(const SampleRow& row, const SampleResult& result) {
  const std::vector<float>& logits = row.logits;
  const double maximum = std::ranges::max(logits);
  double mass = 0;
  for (const float logit : logits) mass += std::exp(logit - maximum);
  const auto check = [&](int token, float actual) {
    const double expected = logits[token] - maximum - std::log(mass);
    if (actual == expected || std::abs(actual - expected) <= kLogprobSlack) return absl::OkStatus();
    return absl::InternalError(
        absl::StrFormat("token %d has the logprob %.7g, not %.7g", token, actual, expected));
  };
  ABSL_RETURN_IF_ERROR(check(result.token, result.logprob));

  std::vector<int> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::partial_sort(tokens, tokens.begin() + row.params.num_logprobs, [&](int a, int b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  });
  for (int rank = 0; rank < row.params.num_logprobs; ++rank) {
    if (result.top_tokens[rank] != tokens[rank]) {
      return absl::InternalError(absl::StrFormat("top token %d is %d, not %d", rank,
                                                 result.top_tokens[rank], tokens[rank]));
    }
    ABSL_RETURN_IF_ERROR(check(tokens[rank], result.top_logprobs[rank]));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSample(const SampleRow& row, const SampleResult& result) {
  if (result.token < 0 || result.token >= std::ssize(row.logits)) {
    return absl::InternalError(absl::StrFormat("token %d is outside the vocabulary", result.token));
  }
  ABSL_RETURN_IF_ERROR(CheckToken(row, result.token));
  return row.params.num_logprobs < 0 ? absl::OkStatus() : CheckLogprobs(row, result);
}

}  // namespace baton
