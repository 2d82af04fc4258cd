#include "router/prepare.h"

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// A text up to this size is always tokenized whole, so that a refusal can give its exact length.
constexpr size_t kAlwaysEncodedBytes = size_t{256} << 10;

template <typename Request>
EncodeOptions TextEncodeOptions(const Request& request) {
  return {.add_special_tokens = !request.has_add_special_tokens() || request.add_special_tokens()};
}

std::string NewCompletionId(std::string_view prefix) {
  thread_local absl::BitGen random;
  return absl::StrCat(prefix, absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16),
                      absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16));
}

absl::Status PromptTooLong(std::string_view length, int max_model_len) {
  return absl::InvalidArgumentError(
      absl::StrCat("the prompt has ", length, ", but the model's maximum context length is ",
                   max_model_len, " tokens, and that includes at least one of output"));
}

// The longest start of `text` that has at most `size` bytes and ends between two characters.
std::string_view WholeCharacters(std::string_view text, size_t size) {
  const auto is_continuation = [](char byte) { return (byte & 0xC0) == 0x80; };
  while (size > 0 && is_continuation(text[size])) --size;
  return text.substr(0, size);
}

// Refuses a huge text after tokenizing only a start of it. Cutting a text changes how its last word
// splits, so a start counts as proof only if it would fill the context twice.
absl::StatusOr<std::vector<int32_t>> EncodePrompt(const ServedModel& model, std::string_view text,
                                                  const EncodeOptions& options) {
  const int max_model_len = model.card().max_model_len();
  const size_t proof = size_t{2} * max_model_len;
  for (size_t size = std::max(kAlwaysEncodedBytes, 4 * proof); size < text.size(); size *= 2) {
    const std::string_view start = WholeCharacters(text, size);
    ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> ids, model.tokenizer().Encode(start));
    if (ids.size() < proof) continue;
    return PromptTooLong(absl::StrCat(ids.size(), " tokens in just the first ", start.size(),
                                      " of its ", text.size(), " bytes"),
                         max_model_len);
  }
  return model.tokenizer().Encode(text, options);
}

absl::Status CheckPrompt(std::span<const int32_t> prompt, int num_choices,
                         const v1::ModelCard& card) {
  if (prompt.empty()) return absl::InvalidArgumentError("the prompt is empty");
  if (std::ssize(prompt) >= card.max_model_len()) {
    return PromptTooLong(absl::StrCat(prompt.size(), " tokens"), card.max_model_len());
  }
  if (std::ssize(prompt) * num_choices > kMaxSubmittedTokens) {
    return absl::InvalidArgumentError(absl::StrCat("n must be at most ",
                                                   kMaxSubmittedTokens / std::ssize(prompt),
                                                   " for a prompt of ", prompt.size(), " tokens"));
  }
  // Text is checked too: a tokenizer may have more tokens than the model has rows.
  return CheckTokenIds("the prompt", prompt, card.vocab_size());
}

absl::Status CheckSize(std::string_view field, std::string_view value, int max_bytes) {
  if (std::ssize(value) <= max_bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(field, " has ", value.size(), " bytes; the limit is ", max_bytes));
}

absl::StatusOr<PreparedRequest> Assemble(const ServedModel& model, std::string_view id_prefix,
                                         std::span<const int32_t> prompt, ResolvedSampling sampling,
                                         const std::string& cache_salt,
                                         const v1::Scheduling& scheduling) {
  ABSL_RETURN_IF_ERROR(CheckPrompt(prompt, sampling.num_choices, model.card()));
  ABSL_RETURN_IF_ERROR(CheckSize("cache_salt", cache_salt, kMaxCacheSaltBytes));
  ABSL_RETURN_IF_ERROR(CheckSize("user", scheduling.user(), kMaxUserBytes));

  const int num_prompt_tokens = static_cast<int>(prompt.size());
  v1::Submit submit;
  submit.mutable_token_ids()->Add(prompt.begin(), prompt.end());
  submit.set_num_prompt_tokens(num_prompt_tokens);
  submit.set_max_tokens(
      std::min(sampling.max_tokens, model.card().max_model_len() - num_prompt_tokens));
  if (!sampling.ignore_eos) {
    for (const int32_t id : model.eos_token_ids()) submit.add_stop_token_ids(id);
  }
  for (const int32_t id : sampling.output.stop_token_ids) submit.add_stop_token_ids(id);
  *submit.mutable_sampler() = std::move(sampling.sampler);
  submit.set_cache_salt(cache_salt);
  submit.set_priority(scheduling.priority());
  return PreparedRequest{.id = NewCompletionId(id_prefix),
                         .job = {.submit = std::move(submit),
                                 .num_choices = sampling.num_choices,
                                 .caller = scheduling.user(),
                                 .hashed_prompt = HashedPrompt(prompt, cache_salt)},
                         .output = std::move(sampling.output)};
}

}  // namespace

absl::StatusOr<PreparedRequest> Preparer::Prepare(const v1::GenerateRequest& request) const {
  ABSL_ASSIGN_OR_RETURN(ResolvedSampling sampling, ResolveSampling(request.sampling(), model_));
  std::span<const int32_t> prompt = request.tokens().ids();
  std::vector<int32_t> encoded;
  if (request.has_text()) {
    ABSL_ASSIGN_OR_RETURN(encoded,
                          EncodePrompt(model_, request.text(), TextEncodeOptions(request)));
    prompt = encoded;
  }
  return Assemble(model_, "cmpl-", prompt, std::move(sampling), request.cache_salt(),
                  request.scheduling());
}

absl::StatusOr<PreparedRequest> Preparer::Prepare(const v1::ChatRequest& request) const {
  ABSL_ASSIGN_OR_RETURN(ResolvedSampling sampling, ResolveSampling(request.sampling(), model_));
  ABSL_ASSIGN_OR_RETURN(const RenderedChat chat, model_.RenderChat(request.conversation()));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> prompt,
                        EncodePrompt(model_, chat.text, ChatEncodeOptions(chat)));
  return Assemble(model_, "chatcmpl-", prompt, std::move(sampling), request.cache_salt(),
                  request.scheduling());
}

absl::StatusOr<v1::TokenizeResponse> Preparer::Answer(const v1::TokenizeRequest& request) const {
  std::vector<int32_t> ids;
  if (request.has_conversation()) {
    ABSL_ASSIGN_OR_RETURN(const RenderedChat chat, model_.RenderChat(request.conversation()));
    ABSL_ASSIGN_OR_RETURN(ids, model_.tokenizer().Encode(chat.text, ChatEncodeOptions(chat)));
  } else if (request.has_text()) {
    ABSL_ASSIGN_OR_RETURN(ids,
                          model_.tokenizer().Encode(request.text(), TextEncodeOptions(request)));
  } else {
    return absl::InvalidArgumentError("one of text and conversation must be set");
  }
  v1::TokenizeResponse response;
  response.mutable_token_ids()->Add(ids.begin(), ids.end());
  response.set_max_model_len(model_.card().max_model_len());
  return response;
}

absl::StatusOr<v1::DetokenizeResponse> Preparer::Answer(
    const v1::DetokenizeRequest& request) const {
  const int limit = std::max(kMaxDetokenizedTokens, model_.card().max_model_len());
  ABSL_RETURN_IF_ERROR(CheckCount("token_ids", request.token_ids_size(), limit));
  // Accepts any id that Tokenize or Generate can return.
  const int vocab_size = std::max(model_.card().vocab_size(), model_.tokenizer().vocab_size());
  ABSL_RETURN_IF_ERROR(CheckTokenIds("token_ids", request.token_ids(), vocab_size));
  v1::DetokenizeResponse response;
  response.set_text(model_.tokenizer().Decode(request.token_ids(), request.skip_special_tokens()));
  return response;
}

EncodeOptions Preparer::ChatEncodeOptions(const RenderedChat& chat) const {
  // The template has written BOS if the model wants one.
  EncodeOptions options{.add_special_tokens = false};
  if (escape_special_tokens_) options.plain_ranges = chat.typed_ranges;
  return options;
}

}  // namespace baton
