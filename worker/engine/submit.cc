#include "worker/engine/submit.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/sampling_noise.h"
#include "proto/block_hash.h"
#include "worker/engine/step_inputs.h"
#include "worker/scheduler/scheduler.h"

namespace baton {
namespace {

constexpr float kMinTemperature = 1e-5F;  // Below it, sampling is greedy.
constexpr float kMaxPenalty = 2;
constexpr float kMaxBias = 100;

// NaN is in no range.
template <typename T>
absl::Status CheckRange(std::string_view field, T value, T min,
                        T max = std::numeric_limits<T>::max()) {
  if (value >= min && value <= max) return absl::OkStatus();
  const std::string range = max == std::numeric_limits<T>::max()
                                ? absl::StrCat("finite and at least ", min)
                                : absl::StrCat("from ", min, " to ", max);
  return absl::InvalidArgumentError(absl::StrCat(field, " must be ", range, ", not ", value));
}

absl::Status CheckTokens(std::string_view field, std::span<const int32_t> tokens, int vocab_size) {
  for (const int32_t token : tokens) {
    if (token >= 0 && token < vocab_size) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        field, " has the token id ", token, ", but the model's run from 0 to ", vocab_size - 1));
  }
  return absl::OkStatus();
}

absl::StatusOr<SampleParams> ParseSampler(const v1::Sampler& sampler, int vocab_size) {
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

absl::Status CheckLengths(const v1::Submit& submit, int max_model_len) {
  const int num_tokens = submit.token_ids_size();
  if (num_tokens == 0) return absl::InvalidArgumentError("token_ids is empty");
  if (num_tokens >= max_model_len) {
    return absl::InvalidArgumentError(absl::StrCat("token_ids has ", num_tokens,
                                                   " tokens, which leaves no room in a context of ",
                                                   max_model_len));
  }
  ABSL_RETURN_IF_ERROR(CheckRange("num_prompt_tokens", submit.num_prompt_tokens(), 1, num_tokens));
  // A resumed sequence must still have a token to come.
  return CheckRange("max_tokens", submit.max_tokens(), num_tokens - submit.num_prompt_tokens() + 1);
}

absl::Status CheckIdentity(const v1::KvIdentity& peer, const v1::KvIdentity& own) {
  using Field = std::tuple<std::string_view, std::string_view, std::string_view>;
  // Another layout implies another model, and says more.
  for (const auto& [name, theirs, ours] :
       {Field("layout", peer.layout(), own.layout()), Field("dtype", peer.dtype(), own.dtype()),
        Field("model", peer.model(), own.model())}) {
    if (theirs == ours) continue;
    return absl::FailedPreconditionError(absl::StrCat("the peer's KV ", name, " is \"", theirs,
                                                      "\", but this worker's is \"", ours, "\""));
  }
  return absl::OkStatus();
}

BlockHash RootOf(const ServedModel& model, std::string_view cache_salt) {
  return RootHash(model.identity.model(), model.identity.dtype(), cache_salt);
}

}  // namespace

absl::StatusOr<SequenceRequest> ParseSubmit(const v1::Submit& submit, const ServedModel& model) {
  ABSL_RETURN_IF_ERROR(CheckLengths(submit, model.max_model_len));
  ABSL_RETURN_IF_ERROR(CheckTokens("token_ids", submit.token_ids(), model.vocab_size));
  ABSL_RETURN_IF_ERROR(CheckTokens("stop_token_ids", submit.stop_token_ids(), model.vocab_size));
  SequenceRequest request;
  ABSL_ASSIGN_OR_RETURN(request.sampling, ParseSampler(submit.sampler(), model.vocab_size));
  ABSL_ASSIGN_OR_RETURN(request.biases, ParseBiases(submit.sampler(), model.vocab_size));
  request.tokens.assign(submit.token_ids().begin(), submit.token_ids().end());
  request.num_prompt_tokens = submit.num_prompt_tokens();
  const int room = model.max_model_len - request.num_prompt_tokens;
  request.max_length = request.num_prompt_tokens + std::min(submit.max_tokens(), room);
  request.stop_tokens.insert(submit.stop_token_ids().begin(), submit.stop_token_ids().end());
  request.root_hash = RootOf(model, submit.cache_salt());
  request.priority = submit.priority();
  return request;
}

absl::StatusOr<std::vector<BlockHash>> ParseFetch(const v1::Fetch& fetch,
                                                  const ServedModel& model) {
  if (fetch.fetch_id() == 0) return absl::InvalidArgumentError("fetch_id must not be 0");
  if (fetch.peer_address().empty()) return absl::InvalidArgumentError("peer_address is empty");
  ABSL_RETURN_IF_ERROR(CheckIdentity(fetch.peer_identity(), model.identity));
  ABSL_RETURN_IF_ERROR(
      CheckRange("the length of token_ids", fetch.token_ids_size(), 0, model.max_model_len));
  ABSL_RETURN_IF_ERROR(CheckTokens("token_ids", fetch.token_ids(), model.vocab_size));
  std::vector<BlockHash> hashes;
  ExtendBlockHashes(RootOf(model, fetch.cache_salt()), fetch.token_ids(), hashes);
  return hashes;
}

v1::SequenceError ToSequenceError(const absl::Status& status) {
  v1::SequenceError error;
  error.set_code(status.raw_code());
  error.set_message(status.message());
  return error;
}

}  // namespace baton
