// What the router and a worker both hold true of sampling. Pure functions.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "proto/sampler_table.h"

namespace baton {

// Below it, sampling is greedy: dividing logits by less could overflow, and would choose the same
// token anyway.
inline constexpr float kMinTemperature = 1e-5F;

inline constexpr int kMaxLogitBiases = 1024;  // Per sequence.

// JSON has no infinity, so a probability of zero gets the number that OpenAI's API gives it.
inline float FiniteLogprob(float logprob) { return std::isfinite(logprob) ? logprob : -9999; }

// In the order of the stages' numbers.
inline constexpr auto kStageNames = [] {
  std::array<std::string_view, std::size(kSamplerStages)> names;
  for (const SamplerStage& stage : kSamplerStages) names.at(stage.number) = stage.name;
  return names;
}();

// Its row of kSamplerNumbers, or null.
const SamplerNumber* FindSamplerNumber(std::string_view name);

// The value, or else the default, of one of kSamplerNumbers.
double NumberOf(const v1::SamplerChain& chain, std::string_view name);

// Every stage once: in the chain's order, with each that it leaves out right after the one before
// it in the default order.
std::vector<int32_t> OrderOf(const v1::SamplerChain& chain);

// Checks all but the token ids. INVALID_ARGUMENT names the field as SamplingParams does.
absl::Status CheckSamplerChain(const v1::SamplerChain& chain);

}  // namespace baton
