// Turns the tokens of one choice into what its client sees: text, log-probabilities and an ending.
// One thread at a time.
#pragma once

#include <cstdint>
#include <span>

#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/chat_reply.h"
#include "router/sampling_params.h"
#include "router/text/detokenizer.h"
#include "router/text/stop_matcher.h"
#include "router/text/tokenizer.h"

namespace baton {

class ChoiceOutput {
 public:
  // `tokenizer`, `options` and `chat` must outlive this and its copies.
  ChoiceOutput(const Tokenizer& tokenizer, const OutputOptions& options,
               const ChatReplyOptions& chat, std::span<const int32_t> prompt);

  // Appends to `choice`, and returns how many tokens that were: those after a stop string are
  // dropped. Not to be called once the choice has finished.
  int Append(const v1::SequenceOutput& output, v1::Choice& choice);
  // Ends the choice without a further token.
  void Finish(v1::FinishReason reason, v1::Choice& choice);

  // If a stop string or a tool call caused this, the worker does not know yet.
  bool finished() const { return finish_reason_ != v1::FINISH_REASON_UNSPECIFIED; }
  v1::FinishReason finish_reason() const { return finish_reason_; }

 private:
  const Tokenizer* tokenizer_;
  const OutputOptions* options_;
  std::span<const int32_t> marker_token_ids_;
  // The text passes through these in turn.
  Detokenizer detokenizer_;
  StopMatcher stop_matcher_;
  ChatReplyParser parser_;
  v1::FinishReason finish_reason_ = v1::FINISH_REASON_UNSPECIFIED;
};

// Adds those of the prompt's log-probabilities that a sequence's first output has.
void AddPromptLogprobs(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                       const v1::SequenceOutput& output, v1::Choice& choice);

}  // namespace baton
