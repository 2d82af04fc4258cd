#include "worker/engine/parse_sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/samplers/chain.h"
#include "kernels/sampling_noise.h"
#include "proto/check_range.h"
#include "proto/sampler_chain.h"
#include "worker/engine/step_sampling.h"

namespace baton {
namespace {

constexpr float kMaxPenalty = 2;
constexpr float kMaxBias = 100;

absl::StatusOr<SampleParams> ParseParams(const v1::Sampler& sampler, int vocab_size) {
  ABSL_RETURN_IF_ERROR(CheckRange("temperature", sampler.temperature(), 0.0F));
  ABSL_RETURN_IF_ERROR(CheckRange("top_k", sampler.top_k(), -1));
  ABSL_RETURN_IF_ERROR(CheckRange("top_p", sampler.top_p(), 0.0F, 1.0F));
  ABSL_RETURN_IF_ERROR(CheckRange("min_p", sampler.min_p(), 0.0F, 1.0F));
  if (!std::isfinite(sampler.repetition_penalty()) || sampler.repetition_penalty() <= 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "repetition_penalty must be finite and above 0, not ", sampler.repetition_penalty()));
  }
  ABSL_RETURN_IF_ERROR(
      CheckRange("frequency_penalty", sampler.frequency_penalty(), -kMaxPenalty, kMaxPenalty));
  ABSL_RETURN_IF_ERROR(
      CheckRange("presence_penalty", sampler.presence_penalty(), -kMaxPenalty, kMaxPenalty));
  ABSL_RETURN_IF_ERROR(CheckRange("choice", sampler.choice(), 0));
  ABSL_RETURN_IF_ERROR(CheckRange("logprobs", sampler.logprobs(), 0, kMaxTopLogprobs));
  return SampleParams{
      .seed = ChoiceSeed(sampler.seed(), sampler.choice()),
      .repetition_penalty = sampler.repetition_penalty(),
      .frequency_penalty = sampler.frequency_penalty(),
      .presence_penalty = sampler.presence_penalty(),
      .temperature = sampler.temperature() < kMinTemperature ? 0 : sampler.temperature(),
      .top_k = sampler.top_k() < vocab_size ? std::max(sampler.top_k(), 0) : 0,
      .top_p = sampler.top_p(),
      .min_p = sampler.min_p(),
      .num_logprobs = sampler.has_logprobs() ? std::min(sampler.logprobs(), vocab_size) : -1};
}

absl::StatusOr<std::vector<LogitBias>> ParseBiases(const v1::Sampler& sampler, int vocab_size) {
  if (sampler.logit_bias_size() > kMaxLogitBiases) {
    return absl::InvalidArgumentError(absl::StrCat("logit_bias has ", sampler.logit_bias_size(),
                                                   " entries; the most is ", kMaxLogitBiases));
  }
  std::vector<LogitBias> biases;
  for (const auto& [token, bias] : sampler.logit_bias()) {
    ABSL_RETURN_IF_ERROR(CheckTokens("logit_bias", {&token, 1}, vocab_size));
    ABSL_RETURN_IF_ERROR(CheckRange("logit_bias", bias, -kMaxBias, kMaxBias));
    biases.push_back({token, bias});
  }
  return biases;
}

// `chain` has been checked.
ChainParams ToChainParams(const v1::SamplerChain& chain) {
  static_assert(ChainParams::kNames == kStageNames);
  ChainParams params;
  std::ranges::copy(OrderOf(chain), params.order.begin());
  params.ForEachNumber([&]<typename T>(std::string_view name, T& setting) {
    using Limits = std::numeric_limits<T>;
    setting =
        static_cast<T>(std::clamp<double>(NumberOf(chain, name), Limits::lowest(), Limits::max()));
  });
  params.mirostat = chain.has_mirostat_mu();
  params.mirostat_mu = chain.mirostat_mu();
  return params;
}

// With no tokens, it is the whole vocabulary.
TokenSet SetOf(std::span<const int32_t> tokens, int vocab_size) {
  TokenSet set(TokenSetWords(vocab_size), tokens.empty() ? ~0U : 0U);
  for (const int32_t token : tokens) set[token / 32] |= 1U << (token % 32);
  return set;
}

template <typename Tokens>
TokenSet Without(TokenSet set, const Tokens& tokens) {
  for (const int32_t token : tokens) set[token / 32] &= ~(1U << (token % 32));
  return set;
}

absl::Status ParseChain(const v1::Sampler& sampler, int vocab_size, SequenceRequest& request) {
  const auto& allowed = sampler.allowed_token_ids();
  const auto& banned = sampler.banned_token_ids();
  const auto& breakers = sampler.chain().dry_breaker_ids();
  ABSL_RETURN_IF_ERROR(CheckTokens("allowed_token_ids", allowed, vocab_size));
  ABSL_RETURN_IF_ERROR(CheckTokens("banned_token_ids", banned, vocab_size));
  ABSL_RETURN_IF_ERROR(CheckTokens("dry_breaker_ids", breakers, vocab_size));
  ABSL_RETURN_IF_ERROR(CheckRange("min_tokens", sampler.min_tokens(), 0));
  const bool is_limited = !allowed.empty() || !banned.empty();
  const bool is_masked = !sampler.grammar().empty();
  const bool lasts = sampler.has_chain() || is_limited || is_masked;
  const bool has_minimum = sampler.min_tokens() > 0 && !request.stop_tokens.empty();
  if (!lasts && !has_minimum) return absl::OkStatus();

  ABSL_RETURN_IF_ERROR(CheckSamplerChain(sampler.chain()));
  SequenceChain chain = {.params = ToChainParams(sampler.chain()),
                         .outlasts_min_length = lasts,
                         .is_masked = is_masked};
  if (!breakers.empty()) chain.breakers = SetOf(breakers, vocab_size);
  TokenSet choosable = Without(SetOf(allowed, vocab_size), banned);
  if (has_minimum) {
    chain.allowed_early = Without(choosable, request.stop_tokens);
    chain.min_length =
        request.num_prompt_tokens +
        std::min(sampler.min_tokens(), request.max_length - request.num_prompt_tokens);
  }
  if (is_limited) chain.allowed = std::move(choosable);
  request.chain = std::make_shared<SequenceChain>(std::move(chain));
  return absl::OkStatus();
}

}  // namespace

absl::Status ParseSampler(const v1::Sampler& sampler, int vocab_size, SequenceRequest& request) {
  ABSL_ASSIGN_OR_RETURN(request.sampling, ParseParams(sampler, vocab_size));
  ABSL_ASSIGN_OR_RETURN(request.biases, ParseBiases(sampler, vocab_size));
  ABSL_RETURN_IF_ERROR(
      CheckRange("prompt_logprobs", sampler.prompt_logprobs(), 0, kMaxTopLogprobs));
  if (sampler.has_prompt_logprobs() && std::ssize(request.tokens) == request.num_prompt_tokens) {
    request.num_prompt_logprobs = std::min(sampler.prompt_logprobs(), vocab_size);
  }
  return ParseChain(sampler, vocab_size, request);
}

absl::Status CheckTokens(std::string_view field, std::span<const int32_t> tokens, int vocab_size) {
  for (const int32_t token : tokens) {
    if (token >= 0 && token < vocab_size) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        field, " has the token id ", token, ", but the model's run from 0 to ", vocab_size - 1));
  }
  return absl::OkStatus();
}

}  // namespace baton
