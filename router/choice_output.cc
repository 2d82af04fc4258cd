#include "router/choice_output.h"

#include <algorithm>

#include "proto/sampler_chain.h"

namespace baton {
namespace {

void SetLogprob(const Tokenizer& tokenizer, int32_t token_id, float logprob,
                v1::TokenLogprob& out) {
  out.set_token_id(token_id);
  out.set_token_bytes(tokenizer.TokenBytes(token_id));
  out.set_logprob(FiniteLogprob(logprob));
}

void SetLogprobs(const Tokenizer& tokenizer, int32_t token_id, const v1::SampledLogprobs& sampled,
                 v1::PositionLogprobs& out) {
  SetLogprob(tokenizer, token_id, sampled.logprob(), *out.mutable_chosen());
  const int num_top = std::min(sampled.top_token_ids_size(), sampled.top_logprobs_size());
  for (int i = 0; i < num_top; ++i) {
    SetLogprob(tokenizer, sampled.top_token_ids(i), sampled.top_logprobs(i), *out.add_top());
  }
}

}  // namespace

ChoiceOutput::ChoiceOutput(const Tokenizer& tokenizer, const OutputOptions& options,
                           const ChatReplyOptions& chat, std::span<const int32_t> prompt)
    : tokenizer_(&tokenizer),
      options_(&options),
      marker_token_ids_(chat.marker_token_ids),
      detokenizer_(tokenizer, options.skip_special_tokens, prompt),
      stop_matcher_(options.stop_strings, options.include_stop),
      parser_(chat) {}

int ChoiceOutput::Append(const v1::SequenceOutput& output, v1::Choice& choice) {
  const int num_tokens = output.token_ids_size();
  for (int i = 0; i < num_tokens; ++i) {
    const int32_t token_id = output.token_ids(i);
    choice.add_token_ids(token_id);
    if (i < output.logprobs_size()) {
      SetLogprobs(*tokenizer_, token_id, output.logprobs(i), *choice.add_logprobs());
    }

    if (i == num_tokens - 1 && output.finish_reason() == v1::FINISH_REASON_STOP) {
      if (std::ranges::count(options_->stop_token_ids, token_id) > 0) {
        choice.set_stop_token_id(token_id);
      }
      if (!options_->include_stop) break;
    }
    const bool is_marker = std::ranges::count(marker_token_ids_, token_id) > 0;
    parser_.Push(stop_matcher_.Push(detokenizer_.Push(token_id, is_marker)), choice);
    if (stop_matcher_.matched().has_value() || parser_.done()) {
      Finish(v1::FINISH_REASON_STOP, choice);
      return i + 1;
    }
  }
  if (output.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
    Finish(output.finish_reason(), choice);
  }
  return num_tokens;
}

void ChoiceOutput::Finish(v1::FinishReason reason, v1::Choice& choice) {
  parser_.Push(stop_matcher_.Push(detokenizer_.Finish()), choice);
  parser_.Push(stop_matcher_.Finish(), choice);
  parser_.Finish(choice);
  if (stop_matcher_.matched().has_value()) {
    choice.set_stop_string(*stop_matcher_.matched());
    reason = v1::FINISH_REASON_STOP;
  }
  if (reason == v1::FINISH_REASON_STOP && parser_.has_calls())
    reason = v1::FINISH_REASON_TOOL_CALLS;
  choice.set_finish_reason(reason);
  finish_reason_ = reason;
}

void AddPromptLogprobs(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                       const v1::SequenceOutput& output, v1::Choice& choice) {
  for (int i = 0; i < output.prompt_logprobs_size() && i + 1 < std::ssize(prompt); ++i) {
    SetLogprobs(tokenizer, prompt[i + 1], output.prompt_logprobs(i), *choice.add_prompt_logprobs());
  }
}

}  // namespace baton
