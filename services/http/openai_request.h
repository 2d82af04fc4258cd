// Reads the JSON bodies of OpenAI's and vLLM's API into the messages of inference.proto. Only
// shapes and types are checked here; the router checks values, for both protocols. Null means
// unset, and unknown fields are ignored. Safe from any thread.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "services/http/openai_reply.h"

namespace baton {

template <typename Request>
struct OpenAiCall {
  Request request;
  ReplyFormat format;
};

// Each fails with INVALID_ARGUMENT naming the field, also for a known field that Baton cannot
// honour.
absl::StatusOr<OpenAiCall<v1::ChatRequest>> ParseChatRequest(std::string_view body);
absl::StatusOr<OpenAiCall<v1::GenerateRequest>> ParseCompletionRequest(std::string_view body);
absl::StatusOr<v1::TokenizeRequest> ParseTokenizeRequest(std::string_view body);
absl::StatusOr<v1::DetokenizeRequest> ParseDetokenizeRequest(std::string_view body);

}  // namespace baton
