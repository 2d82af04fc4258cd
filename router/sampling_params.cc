#include "router/sampling_params.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/check_range.h"
#include "proto/sampler_chain.h"
#include "router/sampler_chain.h"
#include "router/served_model.h"

namespace baton {
namespace {

// Keeps penalized logits finite, and is far beyond any useful value.
constexpr float kMaxRepetitionPenalty = 1000;
constexpr int64_t kFreshSeed = -1;
// The limit on n times the sampler's token ids. Each choice carries them, all in one message.
constexpr int64_t kMaxListedTokens = int64_t{1} << 22;

// Lowest precedence first, since merging overwrites what is set.
v1::SamplingParams WithDefaults(const v1::SamplingParams& requested, const v1::ModelCard& card) {
  v1::SamplingParams params;
  params.set_temperature(1);
  params.set_top_p(1);
  params.set_repetition_penalty(1);
  params.set_seed(kFreshSeed);
  params.set_n(1);
  params.set_max_tokens(card.max_model_len());
  params.set_skip_special_tokens(true);
  params.MergeFrom(card.default_sampling());
  params.MergeFrom(requested);
  return params;
}

absl::Status CheckNumbers(const v1::SamplingParams& params) {
  ABSL_RETURN_IF_ERROR(CheckRange("temperature", params.temperature(), 0.0F));
  ABSL_RETURN_IF_ERROR(CheckRange("top_k", params.top_k(), -1));
  ABSL_RETURN_IF_ERROR(CheckRange("top_p", params.top_p(), 0.0F, 1.0F));
  ABSL_RETURN_IF_ERROR(CheckRange("min_p", params.min_p(), 0.0F, 1.0F));
  ABSL_RETURN_IF_ERROR(CheckRange("repetition_penalty", params.repetition_penalty(),
                                  1 / kMaxRepetitionPenalty, kMaxRepetitionPenalty));
  ABSL_RETURN_IF_ERROR(CheckRange("frequency_penalty", params.frequency_penalty(), -2.0F, 2.0F));
  ABSL_RETURN_IF_ERROR(CheckRange("presence_penalty", params.presence_penalty(), -2.0F, 2.0F));
  ABSL_RETURN_IF_ERROR(CheckRange("n", params.n(), 1, kMaxChoices));
  ABSL_RETURN_IF_ERROR(CheckRange("max_tokens", params.max_tokens(), 1));
  ABSL_RETURN_IF_ERROR(CheckRange("min_tokens", params.min_tokens(), 0, params.max_tokens()));
  return CheckRange("logprobs", params.logprobs(), 0, kMaxLogprobs);
}

absl::Status CheckLogitBias(const v1::SamplingParams& params, int vocab_size) {
  ABSL_RETURN_IF_ERROR(CheckCount("logit_bias", params.logit_bias().size(), kMaxLogitBiases));
  for (const auto& [token_id, bias] : params.logit_bias()) {
    ABSL_RETURN_IF_ERROR(CheckTokenIds("logit_bias", {&token_id, 1}, vocab_size));
    ABSL_RETURN_IF_ERROR(
        CheckRange(absl::StrCat("logit_bias[", token_id, "]"), bias, -100.0F, 100.0F));
  }
  return absl::OkStatus();
}

absl::Status CheckStops(const v1::SamplingParams& params, int vocab_size) {
  ABSL_RETURN_IF_ERROR(CheckCount("stop", params.stop_size(), kMaxStopStrings));
  for (const std::string& stop : params.stop()) {
    if (stop.empty() || stop.size() > kMaxStopStringBytes) {
      return absl::InvalidArgumentError(absl::StrCat(
          "stop strings must have 1 to ", kMaxStopStringBytes, " bytes, not ", stop.size()));
    }
  }
  ABSL_RETURN_IF_ERROR(CheckCount("stop_token_ids", params.stop_token_ids_size(), kMaxStopTokens));
  return CheckTokenIds("stop_token_ids", params.stop_token_ids(), vocab_size);
}

absl::Status CheckBans(const v1::SamplingParams& params, const ServedModel& model) {
  const int vocab_size = model.card().vocab_size();
  const auto& allowed = params.allowed_token_ids();
  const auto& bans = params.custom_token_bans();
  ABSL_RETURN_IF_ERROR(CheckTokenIds("allowed_token_ids", allowed, vocab_size));
  ABSL_RETURN_IF_ERROR(CheckTokenIds("custom_token_bans", bans, vocab_size));
  absl::flat_hash_set<int32_t> hidden(bans.begin(), bans.end());
  if (params.min_tokens() > 0) {
    hidden.insert(params.stop_token_ids().begin(), params.stop_token_ids().end());
    if (!params.ignore_eos())
      hidden.insert(model.eos_token_ids().begin(), model.eos_token_ids().end());
  }
  const auto is_hidden = [&](int32_t id) { return hidden.contains(id); };
  if (allowed.empty() ? std::ssize(hidden) < vocab_size
                      : !std::ranges::all_of(allowed, is_hidden)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "allowed_token_ids, custom_token_bans and min_tokens leave no token to choose");
}

absl::Status CheckListSizes(const v1::Sampler& sampler, int num_choices) {
  const int64_t size = int64_t{sampler.allowed_token_ids_size()} + sampler.banned_token_ids_size() +
                       sampler.chain().dry_breaker_ids_size();
  if (size * num_choices <= kMaxListedTokens) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("allowed_token_ids, custom_token_bans and dry_sequence_breakers name ", size,
                   " tokens; that times n must be at most ", kMaxListedTokens));
}

v1::Sampler MakeSampler(const v1::SamplingParams& params, int vocab_size) {
  thread_local absl::BitGen random;
  v1::Sampler sampler;
  sampler.set_temperature(params.temperature() < kMinTemperature ? 0 : params.temperature());
  sampler.set_top_k(params.top_k() > 0 && params.top_k() < vocab_size ? params.top_k() : 0);
  sampler.set_top_p(params.top_p());
  sampler.set_min_p(params.min_p());
  sampler.set_repetition_penalty(params.repetition_penalty());
  sampler.set_frequency_penalty(params.frequency_penalty());
  sampler.set_presence_penalty(params.presence_penalty());
  *sampler.mutable_logit_bias() = params.logit_bias();
  sampler.set_seed(params.seed() == kFreshSeed ? absl::Uniform<uint64_t>(random)
                                               : static_cast<uint64_t>(params.seed()));
  if (params.has_logprobs()) sampler.set_logprobs(params.logprobs());
  sampler.set_min_tokens(params.min_tokens());
  *sampler.mutable_banned_token_ids() = params.custom_token_bans();
  *sampler.mutable_allowed_token_ids() = params.allowed_token_ids();
  return sampler;
}

}  // namespace

absl::StatusOr<ResolvedSampling> ResolveSampling(const v1::SamplingParams& requested,
                                                 const ServedModel& model) {
  const v1::ModelCard& card = model.card();
  const v1::SamplingParams params = WithDefaults(requested, card);
  ABSL_RETURN_IF_ERROR(CheckNumbers(params));
  ABSL_RETURN_IF_ERROR(CheckLogitBias(params, card.vocab_size()));
  ABSL_RETURN_IF_ERROR(CheckStops(params, card.vocab_size()));
  ABSL_RETURN_IF_ERROR(CheckBans(params, model));
  v1::Sampler sampler = MakeSampler(params, card.vocab_size());
  ABSL_ASSIGN_OR_RETURN(std::optional<v1::SamplerChain> chain,
                        ResolveSamplerChain(params, model.tokenizer(), card.vocab_size()));
  if (chain) *sampler.mutable_chain() = *std::move(chain);
  ABSL_RETURN_IF_ERROR(CheckListSizes(sampler, params.n()));
  return ResolvedSampling{
      .sampler = std::move(sampler),
      .num_choices = params.n(),
      .max_tokens = params.max_tokens(),
      .ignore_eos = params.ignore_eos(),
      .output = {.stop_strings = std::make_shared<const StopStrings>(
                     std::vector<std::string>(params.stop().begin(), params.stop().end())),
                 .stop_token_ids = {params.stop_token_ids().begin(), params.stop_token_ids().end()},
                 .include_stop = params.include_stop_str_in_output(),
                 .skip_special_tokens = params.skip_special_tokens()}};
}

absl::Status CheckCount(std::string_view field, size_t count, size_t limit) {
  if (count <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(field, " has ", count, " entries; the limit is ", limit));
}

absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids, int vocab_size) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocab_size) {
      return absl::InvalidArgumentError(absl::StrCat(field, " has token id ", id,
                                                     ", outside the model's vocabulary of 0 to ",
                                                     vocab_size - 1));
    }
  }
  return absl::OkStatus();
}

}  // namespace baton
