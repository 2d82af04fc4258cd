// The slow part of a request, which runs on the text pool: validation, chat template and tokenizer.
// Safe from any thread. Every error is INVALID_ARGUMENT and names the field at fault.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "router/chat_reply.h"
#include "router/choice_plan.h"
#include "router/dispatch/dispatcher.h"
#include "router/generation.h"
#include "router/sampling_params.h"
#include "router/served_model.h"

namespace baton {

inline constexpr int kMaxCacheSaltBytes = 1024;
inline constexpr int kMaxUserBytes = 256;
// The limit on a request's sequences: its prompts times n, or times best_of.
inline constexpr int kMaxSequences = 1024;
// The limit on their prompts' tokens. Each sequence carries its prompt to the worker, and those of
// one prompt go in one message.
inline constexpr int64_t kMaxSubmittedTokens = int64_t{1} << 24;
// The limit on the log-probabilities of those tokens and their alternatives, all of which the
// router may hold at once.
inline constexpr int64_t kMaxPromptLogprobs = int64_t{1} << 21;
// Bounds a Detokenize reply, since one token can be hundreds of bytes. A longer context raises it.
inline constexpr int kMaxDetokenizedTokens = 1 << 20;

struct PreparedPrompt {
  Job job;
  // What the text of each of its choices starts with.
  std::string echo;
};

// How the outputs of a request's jobs become its reply.
struct ReplyOptions {
  ChoicePlan plan;
  OutputOptions output;
  ChatReplyOptions chat;
};

struct PreparedRequest {
  // Completion.id.
  std::string id;
  // At least one.
  std::vector<PreparedPrompt> prompts;
  ReplyOptions reply;
  // Completion.model, if that is not the model's own name.
  std::string adapter_name;
};

// The LoRA adapter that a request names. Both are empty if it names none.
struct ChosenAdapter {
  std::string name;
  std::string digest;
};

class Preparer {
 public:
  // `model` must outlive this. For `escape_special_tokens`, see RouterOptions.
  Preparer(const ServedModel& model, bool escape_special_tokens, ChosenAdapter adapter = {})
      : model_(model),
        escape_special_tokens_(escape_special_tokens),
        adapter_(std::move(adapter)) {}

  absl::StatusOr<PreparedRequest> Prepare(const v1::GenerateRequest& request,
                                          Delivery delivery) const;
  absl::StatusOr<PreparedRequest> Prepare(const v1::ChatRequest& request, Delivery delivery) const;

  // These two need no worker, so they are answered outright.
  absl::StatusOr<v1::TokenizeResponse> Answer(const v1::TokenizeRequest& request) const;
  absl::StatusOr<v1::DetokenizeResponse> Answer(const v1::DetokenizeRequest& request) const;

 private:
  EncodeOptions ChatEncodeOptions(const RenderedChat& chat) const;

  const ServedModel& model_;
  bool escape_special_tokens_;
  ChosenAdapter adapter_;
};

}  // namespace baton
