#include "router/prepare.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/output_grammar.h"

namespace baton {
namespace {

// A text up to this size is always tokenized whole, so that a refusal can give its exact length.
constexpr size_t kAlwaysEncodedBytes = size_t{256} << 10;
// Every sequence carries the sampler, which may list the whole vocabulary or hold a grammar.
constexpr int64_t kMaxSamplerBytes = int64_t{32} << 20;

template <typename Request>
EncodeOptions TextEncodeOptions(const Request& request) {
  return {.add_special_tokens = !request.has_add_special_tokens() || request.add_special_tokens()};
}

uint64_t RandomBits() {
  thread_local absl::BitGen random;
  return absl::Uniform<uint64_t>(random);
}

std::string NewCompletionId(std::string_view prefix) {
  return absl::StrCat(prefix, absl::Hex(RandomBits(), absl::kZeroPad16),
                      absl::Hex(RandomBits(), absl::kZeroPad16));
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

absl::Status CheckPrompt(std::span<const int32_t> prompt, const v1::ModelCard& card) {
  if (prompt.empty()) return absl::InvalidArgumentError("the prompt is empty");
  if (std::ssize(prompt) >= card.max_model_len()) {
    return PromptTooLong(absl::StrCat(prompt.size(), " tokens"), card.max_model_len());
  }
  // Text is checked too: a tokenizer may have more tokens than the model has rows.
  return CheckTokenIds("the prompt", prompt, card.vocab_size());
}

absl::Status CheckSize(std::string_view field, std::string_view value, int max_bytes) {
  if (std::ssize(value) <= max_bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(field, " has ", value.size(), " bytes; the limit is ", max_bytes));
}

// Puts a request together, one prompt at a time.
class Assembler {
 public:
  template <typename Request>
  static absl::StatusOr<Assembler> Create(const ServedModel& model, const Request& request,
                                          bool echo, Delivery delivery,
                                          ChatReplyOptions chat = {}) {
    ABSL_ASSIGN_OR_RETURN(PlannedSampling planned,
                          PlanChoices(request.sampling(), echo, delivery, model));
    ABSL_RETURN_IF_ERROR(CheckSize("cache_salt", request.cache_salt(), kMaxCacheSaltBytes));
    ABSL_RETURN_IF_ERROR(CheckSize("user", request.scheduling().user(), kMaxUserBytes));
    std::string& grammar = *planned.sampling.sampler.mutable_grammar();
    ABSL_ASSIGN_OR_RETURN(grammar, WriteOutputGrammar(request.sampling(), chat, model));
    // A grammar counts them as text, so they must show.
    if (!grammar.empty()) chat.marker_token_ids = FindMarkerTokens(model.tokenizer());
    Assembler assembler(model, std::move(planned), echo);
    assembler.reply_.chat = std::move(chat);
    ABSL_RETURN_IF_ERROR(assembler.CheckSequences(/*num_prompts=*/1));
    assembler.seeded_ = request.sampling().has_seed() && request.sampling().seed() != -1;
    assembler.common_.submit.set_cache_salt(request.cache_salt());
    assembler.common_.submit.set_priority(request.scheduling().priority());
    assembler.common_.caller = request.scheduling().user();
    return assembler;
  }

  // A GenerateRequest with one prompt, or a Prompt.
  template <typename Holder>
  absl::Status Add(const Holder& holder, const EncodeOptions& options) {
    return holder.has_text() ? AddText(holder.text(), options) : AddTokens(holder.tokens().ids());
  }

  absl::Status AddText(std::string_view text, const EncodeOptions& options) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> ids,
                          reply_.plan.max_prompt_tokens.has_value()
                              ? model_.tokenizer().Encode(text, options)
                              : EncodePrompt(model_, text, options));
    return AddTokens(ids, text);
  }

  absl::Status AddBatch(const v1::Prompts& batch, const EncodeOptions& options) {
    if (batch.prompts().empty()) return absl::InvalidArgumentError("the batch has no prompts");
    ABSL_RETURN_IF_ERROR(CheckSequences(batch.prompts_size()));
    for (int i = 0; i < batch.prompts_size(); ++i) {
      const absl::Status status = Add(batch.prompts(i), options);
      if (status.ok()) continue;
      return absl::InvalidArgumentError(absl::StrCat("prompt[", i, "]: ", status.message()));
    }
    return absl::OkStatus();
  }

  PreparedRequest Finish(std::string_view id_prefix, const ChosenAdapter& adapter) && {
    for (PreparedPrompt& prompt : prompts_) {
      v1::Submit& submit = prompt.job.submit;
      submit.set_adapter_digest(adapter.digest);
      prompt.job.hashed_prompt =
          HashedPrompt(submit.token_ids(), submit.cache_salt(), adapter.digest);
    }
    return {NewCompletionId(id_prefix), std::move(prompts_), std::move(reply_), adapter.name};
  }

 private:
  Assembler(const ServedModel& model, PlannedSampling planned, bool echo)
      : model_(model), echo_(echo), reply_{planned.plan, std::move(planned.sampling.output)} {
    v1::Submit& submit = common_.submit;
    submit.set_max_tokens(planned.sampling.max_tokens);
    if (!planned.sampling.ignore_eos) {
      for (const int32_t id : model.eos_token_ids()) submit.add_stop_token_ids(id);
    }
    for (const int32_t id : reply_.output.stop_token_ids) submit.add_stop_token_ids(id);
    *submit.mutable_sampler() = std::move(planned.sampling.sampler);
    common_.num_choices = reply_.plan.num_candidates;
  }

  // `text` is what they were encoded from.
  absl::Status AddTokens(std::span<const int32_t> ids,
                         std::optional<std::string_view> text = std::nullopt) {
    if (const auto limit = reply_.plan.max_prompt_tokens; limit && std::ssize(ids) > *limit) {
      ids = ids.last(*limit);
      text.reset();
    }
    ABSL_RETURN_IF_ERROR(CheckPrompt(ids, model_.card()));
    num_tokens_ += std::ssize(ids);
    ABSL_RETURN_IF_ERROR(CheckTotals());

    PreparedPrompt& prompt = prompts_.emplace_back(common_);
    v1::Submit& submit = prompt.job.submit;
    submit.mutable_token_ids()->Add(ids.begin(), ids.end());
    submit.set_num_prompt_tokens(submit.token_ids_size());
    submit.set_max_tokens(
        std::min(submit.max_tokens(), model_.card().max_model_len() - submit.token_ids_size()));
    // Or equal prompts would get equal choices.
    if (!seeded_ && prompts_.size() > 1) submit.mutable_sampler()->set_seed(RandomBits());
    if (echo_) {
      prompt.echo = text.has_value()
                        ? std::string(*text)
                        : model_.tokenizer().Decode(ids, reply_.output.skip_special_tokens);
    }
    return absl::OkStatus();
  }

  absl::Status CheckSequences(int64_t num_prompts) const {
    const int64_t count = num_prompts * reply_.plan.num_candidates;
    const int64_t sampler_bytes = common_.submit.sampler().ByteSizeLong();
    const int64_t limit = std::min<int64_t>(kMaxSequences, kMaxSamplerBytes / sampler_bytes);
    if (count <= limit) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "the number of prompts times ", CountField(), " must be at most ", limit,
        limit < kMaxSequences ? " with such a large grammar or such long lists of tokens" : "",
        ", not ", count));
  }

  absl::Status CheckTotals() const {
    const int64_t num_submitted = num_tokens_ * reply_.plan.num_candidates;
    if (num_tokens_ > kMaxSubmittedTokens) {
      return absl::InvalidArgumentError(
          absl::StrCat("the prompts have more than ", kMaxSubmittedTokens, " tokens in all"));
    }
    if (num_submitted > kMaxSubmittedTokens) {
      return absl::InvalidArgumentError(absl::StrCat(CountField(), " must be at most ",
                                                     kMaxSubmittedTokens / num_tokens_, " for ",
                                                     num_tokens_, " tokens of prompt"));
    }
    const int64_t num_logprobs = num_submitted * (reply_.plan.prompt_logprobs.value_or(-1) + 1);
    if (num_logprobs <= kMaxPromptLogprobs) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("prompt_logprobs, or echo with logprobs, asks for ", num_logprobs,
                     " log-probabilities; the limit is ", kMaxPromptLogprobs));
  }

  std::string_view CountField() const {
    return reply_.plan.num_candidates > reply_.plan.num_choices ? "best_of" : "n";
  }

  const ServedModel& model_;
  bool echo_;
  bool seeded_ = false;
  ReplyOptions reply_;
  // All of a job but its prompt.
  Job common_;
  std::vector<PreparedPrompt> prompts_;
  int64_t num_tokens_ = 0;
};

}  // namespace

absl::StatusOr<PreparedRequest> Preparer::Prepare(const v1::GenerateRequest& request,
                                                  Delivery delivery) const {
  ABSL_ASSIGN_OR_RETURN(Assembler assembler,
                        Assembler::Create(model_, request, request.echo(), delivery));
  const EncodeOptions options = TextEncodeOptions(request);
  ABSL_RETURN_IF_ERROR(request.has_batch() ? assembler.AddBatch(request.batch(), options)
                                           : assembler.Add(request, options));
  return std::move(assembler).Finish("cmpl-", adapter_);
}

absl::StatusOr<PreparedRequest> Preparer::Prepare(const v1::ChatRequest& request,
                                                  Delivery delivery) const {
  ABSL_ASSIGN_OR_RETURN(const RenderedChat chat, model_.RenderChat(request.conversation()));
  ABSL_ASSIGN_OR_RETURN(ChatReplyOptions reply, ResolveChatReply(request, chat.syntax, model_));
  ABSL_ASSIGN_OR_RETURN(Assembler assembler, Assembler::Create(model_, request, /*echo=*/false,
                                                               delivery, std::move(reply)));
  ABSL_RETURN_IF_ERROR(assembler.AddText(chat.text, ChatEncodeOptions(chat)));
  return std::move(assembler).Finish("chatcmpl-", adapter_);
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
