#include "proto/sampler_chain.h"

#include <algorithm>
#include <limits>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/check_range.h"

namespace baton {
namespace {

// Finding the n-grams takes up to this many comparisons for each token of the context.
constexpr int kMaxNgramSize = 100;
constexpr float kAny = std::numeric_limits<float>::max();

struct FloatField {
  std::string_view name;
  float (v1::SamplerChain::*get)() const;
  float low;
  float high;
};

using Chain = v1::SamplerChain;
constexpr FloatField kFloatFields[] = {
    {"dry_multiplier", &Chain::dry_multiplier, 0, kAny},
    {"dynatemp_min", &Chain::dynatemp_min, 0, kAny},
    {"dynatemp_max", &Chain::dynatemp_max, 0, kAny},
    {"dynatemp_exponent", &Chain::dynatemp_exponent, 0, kAny},
    {"nsigma", &Chain::nsigma, 0, kAny},
    {"top_a", &Chain::top_a, 0, kAny},
    {"tfs", &Chain::tfs, 0, 1},
    {"eta_cutoff", &Chain::eta_cutoff, 0, 1},
    {"epsilon_cutoff", &Chain::epsilon_cutoff, 0, 1},
    {"typical_p", &Chain::typical_p, 0, 1},
    {"smoothing_factor", &Chain::smoothing_factor, 0, kAny},
    {"smoothing_curve", &Chain::smoothing_curve, 0, kAny},
    {"xtc_threshold", &Chain::xtc_threshold, 0, 1},
    {"xtc_probability", &Chain::xtc_probability, 0, 1},
    {"skew", &Chain::skew, 0, kAny},
    {"mirostat_tau", &Chain::mirostat_tau, 0, 1000},
    {"mirostat_eta", &Chain::mirostat_eta, 0, 1000},
    {"mirostat_mu", &Chain::mirostat_mu, -kAny, kAny},
};

absl::Status CheckStages(const Chain& chain) {
  for (int stage = 0; stage < std::ssize(kStageNames); ++stage) {
    const auto count = std::ranges::count(chain.stages(), stage);
    if (count == 1) continue;
    return absl::InvalidArgumentError(absl::StrCat("sampler_priority must list each of the ",
                                                   kStageNames.size(), " stages once, but has ",
                                                   kStageNames[stage], " ", count, " times"));
  }
  if (chain.stages_size() == std::ssize(kStageNames)) return absl::OkStatus();
  return absl::InvalidArgumentError("sampler_priority has a stage that does not exist");
}

}  // namespace

absl::Status CheckSamplerChain(const Chain& chain) {
  for (const auto& [name, get, low, high] : kFloatFields) {
    ABSL_RETURN_IF_ERROR(CheckRange(name, (chain.*get)(), low, high));
  }
  // Front ends send whatever the sliders of a sampler that is off were left at.
  ABSL_RETURN_IF_ERROR(
      CheckRange("dry_base", chain.dry_base(), chain.dry_multiplier() > 0 ? 1.0F : 0.0F));
  ABSL_RETURN_IF_ERROR(CheckRange("dry_allowed_length", chain.dry_allowed_length(), 0));
  ABSL_RETURN_IF_ERROR(CheckRange("dry_range", chain.dry_range(), -1));
  ABSL_RETURN_IF_ERROR(
      CheckRange("no_repeat_ngram_size", chain.no_repeat_ngram_size(), 0, kMaxNgramSize));
  if (chain.dynatemp_min() > chain.dynatemp_max()) {
    return absl::InvalidArgumentError(absl::StrCat("dynatemp_min is ", chain.dynatemp_min(),
                                                   ", which is more than dynatemp_max"));
  }
  return CheckStages(chain);
}

}  // namespace baton
