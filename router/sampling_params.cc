#include "router/sampling_params.h"

#include <limits>
#include <string>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// Dividing logits by less could overflow, and would choose the same token anyway.
constexpr float kMinTemperature = 1e-5F;
// Keeps penalized logits finite, and is far beyond any useful value.
constexpr float kMaxRepetitionPenalty = 1000;
constexpr int64_t kFreshSeed = -1;

// Written so that NaN fails. The largest value of T as `high` means no upper limit.
template <typename T>
absl::Status CheckRange(std::string_view field, T value, T low,
                        T high = std::numeric_limits<T>::max()) {
  if (value >= low && value <= high) return absl::OkStatus();
  const std::string range = high == std::numeric_limits<T>::max()
                                ? absl::StrCat("a number of at least ", low)
                                : absl::StrCat("between ", low, " and ", high);
  return absl::InvalidArgumentError(absl::StrCat(field, " must be ", range, ", not ", value));
}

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
  return sampler;
}

}  // namespace

absl::StatusOr<ResolvedSampling> ResolveSampling(const v1::SamplingParams& requested,
                                                 const v1::ModelCard& card) {
  const v1::SamplingParams params = WithDefaults(requested, card);
  ABSL_RETURN_IF_ERROR(CheckNumbers(params));
  ABSL_RETURN_IF_ERROR(CheckLogitBias(params, card.vocab_size()));
  ABSL_RETURN_IF_ERROR(CheckStops(params, card.vocab_size()));
  return ResolvedSampling{
      .sampler = MakeSampler(params, card.vocab_size()),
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
