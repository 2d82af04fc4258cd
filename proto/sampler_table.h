// The sampler chain as users see it: its stages, and the numbers that set them. The HTTP API, the
// router and the worker all read requests by these rows; kernels/samplers/ has what each stage
// does.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

namespace baton {

struct SamplerStage {
  std::string_view name;
  int32_t number = 0;
};

// In the default order. A new stage takes the next number.
inline constexpr SamplerStage kSamplerStages[] = {
    {"dry", 7},        {"penalties", 6},   {"no_repeat_ngram", 8}, {"temperature", 5},
    {"top_nsigma", 9}, {"top_p_top_k", 0}, {"top_a", 1},           {"min_p", 2},
    {"tfs", 3},        {"eta_cutoff", 10}, {"epsilon_cutoff", 11}, {"typical_p", 4},
    {"quadratic", 12}, {"xtc", 13},
};

// An order must list the stages numbered below this. It stays as it is when stages are added, so
// that the orders which clients send stay valid.
inline constexpr int kNumRequiredStages = 14;

// A float or int32 field of SamplingParams.
struct SamplerNumber {
  std::string_view name;
  double unset = 0;
  double low = 0;
  double high = std::numeric_limits<double>::max();
  // If not, it only tunes a sampler that another number turns on.
  bool turns_on = false;
};

inline constexpr SamplerNumber kSamplerNumbers[] = {
    {.name = "dry_multiplier", .turns_on = true},
    {.name = "dry_base", .unset = 1.75},
    {.name = "dry_allowed_length", .unset = 2},
    {.name = "dry_range", .low = -1},
    // Finding the n-grams takes up to this many comparisons for each token of the context.
    {.name = "no_repeat_ngram_size", .high = 100, .turns_on = true},
    {.name = "dynatemp_min"},
    {.name = "dynatemp_max", .turns_on = true},
    {.name = "dynatemp_exponent", .unset = 1},
    {.name = "nsigma", .turns_on = true},
    {.name = "top_a", .turns_on = true},
    {.name = "tfs", .unset = 1, .high = 1, .turns_on = true},
    {.name = "eta_cutoff", .high = 1, .turns_on = true},
    {.name = "epsilon_cutoff", .high = 1, .turns_on = true},
    {.name = "typical_p", .unset = 1, .high = 1, .turns_on = true},
    {.name = "smoothing_factor", .turns_on = true},
    {.name = "smoothing_curve", .unset = 1},
    {.name = "xtc_threshold", .unset = 0.1, .high = 1},
    {.name = "xtc_probability", .high = 1, .turns_on = true},
    {.name = "skew", .turns_on = true},
    {.name = "mirostat_tau", .high = 1000},
    {.name = "mirostat_eta", .high = 1000},
};

}  // namespace baton
