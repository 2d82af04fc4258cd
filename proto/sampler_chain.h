// What the router and a worker both hold true of sampling. Pure functions.
#pragma once

#include <array>
#include <cmath>
#include <string_view>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"

namespace baton {

// Below it, sampling is greedy: dividing logits by less could overflow, and would choose the same
// token anyway.
inline constexpr float kMinTemperature = 1e-5F;

inline constexpr int kMaxLogitBiases = 1024;  // Per sequence.

// JSON has no infinity, so a probability of zero gets the number that OpenAI's API gives it.
inline float FiniteLogprob(float logprob) { return std::isfinite(logprob) ? logprob : -9999; }

// By number.
inline constexpr std::array<std::string_view, 14> kStageNames = {
    "top_p_top_k", "top_a", "min_p",           "tfs",        "typical_p",  "temperature",
    "penalties",   "dry",   "no_repeat_ngram", "top_nsigma", "eta_cutoff", "epsilon_cutoff",
    "quadratic",   "xtc"};

// Checks all but the token ids. INVALID_ARGUMENT names the field as SamplingParams does.
absl::Status CheckSamplerChain(const v1::SamplerChain& chain);

}  // namespace baton
