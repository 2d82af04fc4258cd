#include "router/sampler_chain.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/sampler_chain.h"

namespace baton {
namespace {

using Order = std::array<int32_t, kStageNames.size()>;
constexpr Order kDefaultOrder = {7, 6, 8, 5, 9, 0, 1, 2, 3, 10, 11, 4, 12, 13};
constexpr Order kTemperatureLastOrder = {7, 6, 8, 9, 0, 1, 2, 3, 10, 11, 4, 12, 13, 5};

constexpr std::array<std::string_view, 4> kDefaultBreakers = {"\n", ":", "\"", "*"};
constexpr size_t kMaxBreakers = 64;
constexpr size_t kMaxBreakerBytes = 256;
constexpr int kMirostatVersion = 2;

v1::SamplerChain CopyNumbers(const v1::SamplingParams& params) {
  v1::SamplerChain chain;
  chain.set_dry_multiplier(params.dry_multiplier());
  chain.set_dry_base(params.has_dry_base() ? params.dry_base() : 1.75F);
  chain.set_dry_allowed_length(params.has_dry_allowed_length() ? params.dry_allowed_length() : 2);
  chain.set_dry_range(params.dry_range());
  chain.set_no_repeat_ngram_size(params.no_repeat_ngram_size());
  chain.set_dynatemp_min(params.dynatemp_min());
  chain.set_dynatemp_max(params.dynatemp_max());
  chain.set_dynatemp_exponent(params.has_dynatemp_exponent() ? params.dynatemp_exponent() : 1);
  chain.set_nsigma(params.nsigma());
  chain.set_top_a(params.top_a());
  chain.set_tfs(params.has_tfs() ? params.tfs() : 1);
  chain.set_eta_cutoff(params.eta_cutoff());
  chain.set_epsilon_cutoff(params.epsilon_cutoff());
  chain.set_typical_p(params.has_typical_p() ? params.typical_p() : 1);
  chain.set_smoothing_factor(params.smoothing_factor());
  chain.set_smoothing_curve(params.has_smoothing_curve() ? params.smoothing_curve() : 1);
  chain.set_xtc_threshold(params.has_xtc_threshold() ? params.xtc_threshold() : 0.1F);
  chain.set_xtc_probability(params.xtc_probability());
  chain.set_skew(params.skew());
  chain.set_mirostat_tau(params.mirostat_tau());
  chain.set_mirostat_eta(params.mirostat_eta());
  if (params.mirostat_mode() == kMirostatVersion) chain.set_mirostat_mu(2 * params.mirostat_tau());
  return chain;
}

absl::StatusOr<int32_t> FindStage(std::string_view name) {
  for (int32_t stage = 0; stage < std::ssize(kStageNames); ++stage) {
    if (absl::EqualsIgnoreCase(name, kStageNames[stage]) || name == absl::StrCat(stage))
      return stage;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("sampler_priority has the unknown stage \"", name.substr(0, 64),
                   "\"; from 0 on, the stages are ", absl::StrJoin(kStageNames, ", ")));
}

absl::Status AddStages(const v1::SamplingParams& params, v1::SamplerChain& chain) {
  for (const std::string& name : params.sampler_priority()) {
    ABSL_ASSIGN_OR_RETURN(const int32_t stage, FindStage(name));
    chain.add_stages(stage);
  }
  if (chain.stages().empty()) {
    const Order& order = params.temperature_last() ? kTemperatureLastOrder : kDefaultOrder;
    chain.mutable_stages()->Add(order.begin(), order.end());
  }
  return absl::OkStatus();
}

// A breaker stands for every token that contains it or, if none does, for its own last token.
absl::Status AddBreakers(const v1::SamplingParams& params, const Tokenizer& tokenizer,
                         int vocab_size, v1::SamplerChain& chain) {
  std::vector<std::string_view> breakers(kDefaultBreakers.begin(), kDefaultBreakers.end());
  if (params.has_dry_sequence_breakers()) {
    const auto& values = params.dry_sequence_breakers().values();
    breakers.assign(values.begin(), values.end());
  }
  const auto is_odd = [](std::string_view text) {
    return text.empty() || text.size() > kMaxBreakerBytes;
  };
  if (breakers.size() > kMaxBreakers || std::ranges::any_of(breakers, is_odd)) {
    return absl::InvalidArgumentError(absl::StrCat("dry_sequence_breakers must be at most ",
                                                   kMaxBreakers, " strings of 1 to ",
                                                   kMaxBreakerBytes, " bytes"));
  }
  std::set<int32_t> ids;
  for (const std::string_view breaker : breakers) {
    bool found = false;
    for (int32_t id = 0; id < vocab_size; ++id) {
      if (!absl::StrContains(tokenizer.TokenBytes(id), breaker)) continue;
      ids.insert(id);
      found = true;
    }
    if (found) continue;
    ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> own,
                          tokenizer.Encode(breaker, {.add_special_tokens = false}));
    if (!own.empty() && own.back() < vocab_size) ids.insert(own.back());
  }
  chain.mutable_dry_breaker_ids()->Add(ids.begin(), ids.end());
  return absl::OkStatus();
}

bool DoesAnything(const v1::SamplerChain& chain) {
  return chain.dry_multiplier() > 0 || chain.no_repeat_ngram_size() > 0 ||
         chain.dynatemp_max() > 0 || chain.nsigma() > 0 || chain.top_a() > 0 || chain.tfs() < 1 ||
         chain.eta_cutoff() > 0 || chain.epsilon_cutoff() > 0 || chain.typical_p() < 1 ||
         chain.smoothing_factor() > 0 || chain.xtc_probability() > 0 || chain.skew() > 0 ||
         chain.has_mirostat_mu() || !std::ranges::equal(chain.stages(), kDefaultOrder);
}

}  // namespace

absl::StatusOr<std::optional<v1::SamplerChain>> ResolveSamplerChain(
    const v1::SamplingParams& params, const Tokenizer& tokenizer, int vocab_size) {
  if (params.mirostat_mode() != 0 && params.mirostat_mode() != kMirostatVersion) {
    return absl::InvalidArgumentError(
        absl::StrCat("mirostat_mode must be 0 or 2, not ", params.mirostat_mode()));
  }
  v1::SamplerChain chain = CopyNumbers(params);
  ABSL_RETURN_IF_ERROR(AddStages(params, chain));
  ABSL_RETURN_IF_ERROR(CheckSamplerChain(chain));
  if (!DoesAnything(chain)) return std::nullopt;
  if (chain.dry_multiplier() > 0) {
    ABSL_RETURN_IF_ERROR(AddBreakers(params, tokenizer, vocab_size, chain));
  }
  return chain;
}

}  // namespace baton
