#include "services/http/openai_reply.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "services/http/json_text.h"

namespace baton {
namespace {

constexpr std::string_view kEndOfStream = "data: [DONE]\n\n";

void AppendIds(std::span<const int32_t> ids, std::string& out) {
  absl::StrAppend(&out, "[", absl::StrJoin(ids, ","), "]");
}

void AppendToolCall(const v1::ToolCall& call, bool with_index, std::string& out) {
  out += '{';
  if (with_index) absl::StrAppend(&out, R"("index":)", call.index(), ",");
  out += R"("id":)";
  AppendJsonString(call.id(), out);
  out += R"(,"type":"function","function":{"name":)";
  AppendJsonString(call.name(), out);
  out += R"(,"arguments":)";
  AppendJsonString(call.arguments_json(), out);
  out += "}}";
}

// A chat's message, or its delta.
void AppendMessage(const v1::Choice& choice, const ReplyFormat& format, std::string& out) {
  const bool has_reasoning = format.reasoning && !choice.reasoning_content().empty();
  out += format.stream ? R"(,"delta":{"content":)"
                       : R"(,"message":{"role":"assistant","refusal":null,"content":)";
  // Some clients take any content in a stream for the end of the reasoning.
  if (choice.text().empty() && (!choice.tool_calls().empty() || (format.stream && has_reasoning))) {
    out += "null";
  } else {
    AppendJsonString(choice.text(), out);
  }
  if (has_reasoning) {
    // Clients read one name or the other.
    for (const std::string_view key : {R"(,"reasoning_content":)", R"(,"reasoning":)"}) {
      out += key;
      AppendJsonString(choice.reasoning_content(), out);
    }
  }
  if (!choice.tool_calls().empty()) {
    out += R"(,"tool_calls":)";
    AppendJsonArray(choice.tool_calls(), out,
                    [&](const v1::ToolCall& call) { AppendToolCall(call, format.stream, out); });
  }
  out += '}';
}

std::string_view FinishName(v1::FinishReason reason) {
  if (reason == v1::FINISH_REASON_TOOL_CALLS) return "tool_calls";
  return reason == v1::FINISH_REASON_STOP ? "stop" : "length";
}

void AppendFinish(const v1::Choice& choice, std::string& out) {
  if (choice.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) {
    out += R"(,"finish_reason":null)";
    return;
  }
  absl::StrAppend(&out, R"(,"finish_reason":")", FinishName(choice.finish_reason()),
                  R"(","stop_reason":)");
  if (choice.has_stop_string()) {
    AppendJsonString(choice.stop_string(), out);
  } else if (choice.has_stop_token_id()) {
    absl::StrAppend(&out, choice.stop_token_id());
  } else {
    out += "null";
  }
}

// Leaves the usage object open.
void BeginUsage(int64_t prompt_tokens, int64_t completion_tokens, std::string& out) {
  absl::StrAppend(&out, R"(,"usage":{"prompt_tokens":)", prompt_tokens, R"(,"completion_tokens":)",
                  completion_tokens, R"(,"total_tokens":)", prompt_tokens + completion_tokens);
}

void AppendUsage(const v1::Usage& usage, std::string& out) {
  BeginUsage(usage.prompt_tokens(), usage.completion_tokens(), out);
  absl::StrAppend(&out, R"(,"prompt_tokens_details":{"cached_tokens":)", usage.cached_tokens(),
                  "}}");
}

}  // namespace

void ReplyWriter::Append(const v1::Completion& completion, std::span<const TokenizedPrompt> prompts,
                         std::string& out) {
  prompts_ = prompts;
  if (format_.stream) {
    AppendEvents(completion, out);
  } else {
    AppendWhole(completion, out);
  }
}

std::string ReplyWriter::Opening(const v1::Completion& completion) const {
  std::string_view object = "text_completion";
  if (format_.endpoint == Endpoint::kChat) {
    object = format_.stream ? "chat.completion.chunk" : "chat.completion";
  }
  std::string out = R"({"id":)";
  AppendJsonString(completion.id(), out);
  absl::StrAppend(&out, R"(,"object":")", object, R"(","created":)", created_, R"(,"model":)");
  AppendJsonString(completion.model(), out);
  out += R"(,"choices":)";
  return out;
}

void ReplyWriter::AppendWhole(const v1::Completion& completion, std::string& out) {
  out += Opening(completion);
  AppendJsonArray(completion.choices(), out,
                  [&](const v1::Choice& choice) { AppendChoice(choice, out); });
  if (format_.endpoint == Endpoint::kChat && !completion.choices().empty()) {
    AppendPromptFields(completion.choices(0), out);
  }
  AppendUsage(completion.usage(), out);
  out += '}';
}

void ReplyWriter::AppendEvents(const v1::Completion& delta, std::string& out) {
  if (event_opening_.empty()) event_opening_ = absl::StrCat("data: ", Opening(delta), "[");
  // One event per choice, because most clients read only choices[0].
  for (const v1::Choice& choice : delta.choices()) {
    if (format_.endpoint == Endpoint::kChat && !StateOf(choice).started) {
      AppendRoleEvent(choice, out);
    }
    num_streamed_tokens_ += choice.token_ids_size();
    out += event_opening_;
    AppendChoice(choice, out);
    out += ']';
    EndEvent(out);
  }
  if (!delta.has_usage()) return;
  if (format_.include_usage) {
    absl::StrAppend(&out, event_opening_, "]");
    AppendUsage(delta.usage(), out);
    out += "}\n\n";
  }
  out += kEndOfStream;
}

void ReplyWriter::AppendRoleEvent(const v1::Choice& choice, std::string& out) const {
  absl::StrAppend(&out, event_opening_, R"({"index":)", choice.index(),
                  R"(,"delta":{"role":"assistant","content":""},"logprobs":null,)"
                  R"("finish_reason":null}])");
  AppendPromptFields(choice, out);
  EndEvent(out);
}

void ReplyWriter::EndEvent(std::string& out) const {
  if (format_.include_usage && format_.continuous_usage) {
    int64_t prompt_tokens = 0;
    for (const TokenizedPrompt& prompt : prompts_) prompt_tokens += std::ssize(prompt.token_ids);
    BeginUsage(prompt_tokens, num_streamed_tokens_, out);
    out += '}';
  }
  out += "}\n\n";
}

void ReplyWriter::AppendChoice(const v1::Choice& choice, std::string& out) {
  const bool is_chat = format_.endpoint == Endpoint::kChat;
  const bool is_first = !std::exchange(StateOf(choice).started, true);
  absl::StrAppend(&out, R"({"index":)", choice.index());
  if (is_chat) {
    AppendMessage(choice, format_, out);
  } else {
    out += R"(,"text":)";
    AppendJsonString(choice.text(), out);
    if (is_first) AppendPromptFields(choice, out);
  }
  out += R"(,"logprobs":)";
  if (!format_.logprobs) {
    out += "null";
  } else if (is_chat) {
    AppendChatLogprobs(choice, format_.tokens_as_ids, out);
  } else {
    ScoredPrompt echo;
    if (is_first && format_.echo_logprobs) echo = {&PromptOf(choice), *format_.echo_logprobs};
    AppendCompletionLogprobs(choice, echo, format_.tokens_as_ids, StateOf(choice).offsets, out);
  }
  if (format_.token_ids) {
    out += R"(,"token_ids":)";
    AppendIds(choice.token_ids(), out);
  }
  AppendFinish(choice, out);
  out += '}';
}

void ReplyWriter::AppendPromptFields(const v1::Choice& choice, std::string& out) const {
  if (format_.token_ids) {
    out += R"(,"prompt_token_ids":)";
    AppendIds(PromptOf(choice).token_ids, out);
  }
  if (format_.prompt_logprobs.has_value()) {
    out += R"(,"prompt_logprobs":)";
    AppendPromptLogprobs(choice, *format_.prompt_logprobs, format_.tokens_as_ids, out);
  }
}

const TokenizedPrompt& ReplyWriter::PromptOf(const v1::Choice& choice) const {
  return prompts_[prompts_.size() == 1 ? 0 : choice.index() / format_.choices_per_prompt];
}

ReplyWriter::ChoiceState& ReplyWriter::StateOf(const v1::Choice& choice) {
  if (choice.index() >= std::ssize(choices_)) choices_.resize(choice.index() + 1);
  return choices_[choice.index()];
}

void AppendErrorEvent(std::string_view error_json, std::string& out) {
  absl::StrAppend(&out, "data: ", error_json, "\n\n", kEndOfStream);
}

std::string ModelJson(const v1::Model& model, int64_t created) {
  std::string out = R"({"id":)";
  AppendJsonString(model.name(), out);
  absl::StrAppend(&out, R"(,"object":"model","created":)", created,
                  R"(,"owned_by":"baton","max_model_len":)", model.max_model_len());
  if (!model.parent().empty()) {
    out += R"(,"parent":)";
    AppendJsonString(model.parent(), out);
  }
  return out + '}';
}

std::string ModelListJson(const v1::ListModelsResponse& list, int64_t created) {
  std::string out = R"({"object":"list","data":)";
  AppendJsonArray(list.models(), out,
                  [&](const v1::Model& model) { out += ModelJson(model, created); });
  out += '}';
  return out;
}

std::string ReplyJson(const v1::TokenizeResponse& response) {
  std::string out = absl::StrCat(R"({"count":)", response.token_ids_size(), R"(,"max_model_len":)",
                                 response.max_model_len(), R"(,"tokens":)");
  AppendIds(response.token_ids(), out);
  out += '}';
  return out;
}

std::string ReplyJson(const v1::DetokenizeResponse& response) {
  std::string out = R"({"prompt":)";
  AppendJsonString(response.text(), out);
  out += '}';
  return out;
}

}  // namespace baton
