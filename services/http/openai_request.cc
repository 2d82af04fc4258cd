#include "services/http/openai_request.h"

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/json.h"
#include "router/sampling_params.h"
#include "services/http/json_field.h"
#include "services/http/message_fields.h"
#include "services/http/openai_sampling.h"

namespace baton {
namespace {

using Sampling = v1::SamplingParams;

constexpr int kDefaultCompletionTokens = 16;

// A field of OpenAI's or vLLM's that would change the reply, and that Baton does not implement.
struct UnsupportedField {
  std::string_view name;
  // The value that asks for nothing, as JSON; empty if there is none.
  std::string_view neutral;
};

constexpr UnsupportedField kUnsupportedFields[] = {
    {"audio"},
    {"bad_words", "[]"},
    {"chat_template"},
    {"continue_final_message", "false"},
    {"documents", "[]"},
    {"echo", "false"},
    {"function_call", R"("none")"},
    {"functions", "[]"},
    {"guided_choice"},
    {"guided_grammar"},
    {"guided_json"},
    {"guided_regex"},
    {"kv_transfer_params"},
    {"length_penalty", "1"},
    {"logits_processors", "[]"},
    {"mm_processor_kwargs", "{}"},
    {"modalities", R"(["text"])"},
    {"moderation"},
    {"prediction"},
    {"prompt_embeds"},
    {"prompt_logprobs"},
    {"reasoning_effort"},
    {"return_token_strs", "false"},
    {"spaces_between_special_tokens", "true"},
    {"store", "false"},
    {"structural_tag"},
    {"structured_outputs"},
    {"suffix", R"("")"},
    {"truncate_prompt_tokens"},
    {"use_beam_search", "false"},
    {"verbosity", R"("medium")"},
    {"web_search_options"},
};

absl::Status RequireNeutral(const JsonField& field, std::string_view neutral) {
  if (!field.is_set()) return absl::OkStatus();
  if (neutral.empty()) return field.Error("is not supported");
  ABSL_ASSIGN_OR_RETURN(const Json neutral_value, ParseJson(neutral, field.path()));
  if (field.value() == neutral_value) return absl::OkStatus();
  return field.Error(absl::StrCat("is not supported, except as ", neutral));
}

absl::StatusOr<Json> ParseBody(std::string_view text) {
  ABSL_ASSIGN_OR_RETURN(Json document, ParseJson(text, "the request body"));
  const JsonField body(document);
  ABSL_RETURN_IF_ERROR(body.RequireObject());
  for (const auto& [name, neutral] : kUnsupportedFields) {
    ABSL_RETURN_IF_ERROR(RequireNeutral(body[name], neutral));
  }
  return document;
}

absl::StatusOr<std::string> StringOrEmpty(const JsonField& field) {
  return field.ValueOr<std::string>("");
}

absl::Status RefuseSearchAndFormats(const JsonField& body, const Sampling& sampling) {
  const int choices = sampling.has_n() ? sampling.n() : 1;
  ABSL_ASSIGN_OR_RETURN(const int32_t best_of, body["best_of"].ValueOr(choices));
  if (best_of != 1 && best_of != choices) {
    return body["best_of"].Error("is not supported, except as 1 or n");
  }
  if (const JsonField format = body["response_format"]; format.is_set()) {
    ABSL_RETURN_IF_ERROR(format["type"].Require<std::string>().status());
    ABSL_RETURN_IF_ERROR(RequireNeutral(format["type"], R"("text")"));
  }
  return absl::OkStatus();
}

absl::Status ReadFormat(const JsonField& body, ReplyFormat& format) {
  const JsonField options = body["stream_options"];
  if (options.is_set()) {
    ABSL_RETURN_IF_ERROR(options.RequireObject());
  }
  ABSL_ASSIGN_OR_RETURN(format.stream, body["stream"].ValueOr(false));
  ABSL_ASSIGN_OR_RETURN(format.include_usage, options["include_usage"].ValueOr(false));
  ABSL_ASSIGN_OR_RETURN(format.continuous_usage, options["continuous_usage_stats"].ValueOr(false));
  ABSL_ASSIGN_OR_RETURN(format.token_ids, body["return_token_ids"].ValueOr(false));
  ABSL_ASSIGN_OR_RETURN(format.tokens_as_ids, body["return_tokens_as_token_ids"].ValueOr(false));
  return absl::OkStatus();
}

absl::Status ReadScheduling(const JsonField& body, v1::Scheduling& scheduling) {
  ABSL_ASSIGN_OR_RETURN(*scheduling.mutable_user(), StringOrEmpty(body["user"]));
  return Copy(body["priority"], scheduling, &v1::Scheduling::set_priority);
}

// What chat and completions have in common.
template <typename Request>
absl::Status ReadCall(const JsonField& body, OpenAiCall<Request>& call) {
  ABSL_ASSIGN_OR_RETURN(*call.request.mutable_model(), StringOrEmpty(body["model"]));
  ABSL_ASSIGN_OR_RETURN(*call.request.mutable_cache_salt(), StringOrEmpty(body["cache_salt"]));
  ABSL_RETURN_IF_ERROR(ReadSampling(body, *call.request.mutable_sampling()));
  ABSL_RETURN_IF_ERROR(RefuseSearchAndFormats(body, call.request.sampling()));
  if (body["priority"].is_set() || body["user"].is_set()) {
    ABSL_RETURN_IF_ERROR(ReadScheduling(body, *call.request.mutable_scheduling()));
  }
  return ReadFormat(body, call.format);
}

// A string, or parts, which are joined by line breaks as vLLM does.
absl::StatusOr<std::string> ReadContent(const JsonField& content) {
  if (content.value().is_string()) return content.Require<std::string>();
  if (!content.value().is_array()) return content.Error("must be a string or an array of parts");
  std::string joined;
  std::string_view separator;
  ABSL_RETURN_IF_ERROR(content.ForEachItem([&](const JsonField& part) -> absl::Status {
    ABSL_RETURN_IF_ERROR(part.RequireObject());
    ABSL_ASSIGN_OR_RETURN(const std::string type, part["type"].Require<std::string>());
    if (type != "text" && type != "refusal") {
      return part["type"].Error(R"(is not supported, except as "text": Baton reads no images, )"
                                "audio or files");
    }
    ABSL_ASSIGN_OR_RETURN(const std::string text, part[type].Require<std::string>());
    absl::StrAppend(&joined, separator, text);
    separator = "\n";
    return absl::OkStatus();
  }));
  return joined;
}

absl::Status ReadToolCall(const JsonField& field, v1::ToolCall& call) {
  ABSL_RETURN_IF_ERROR(field.RequireObject());
  ABSL_RETURN_IF_ERROR(RequireNeutral(field["type"], R"("function")"));
  ABSL_ASSIGN_OR_RETURN(*call.mutable_id(), StringOrEmpty(field["id"]));
  ABSL_ASSIGN_OR_RETURN(*call.mutable_name(), field["function"]["name"].Require<std::string>());
  // OpenAI's clients send the arguments as JSON text, those of transformers as an object.
  const JsonField arguments = field["function"]["arguments"];
  if (arguments.is_set() && arguments.value().is_object()) {
    call.set_arguments_json(DumpJson(arguments.value()));
  } else {
    ABSL_ASSIGN_OR_RETURN(*call.mutable_arguments_json(), StringOrEmpty(arguments));
  }
  if (call.arguments_json().empty()) call.set_arguments_json("{}");
  return absl::OkStatus();
}

absl::Status ReadMessage(const JsonField& field, v1::ChatMessage& message) {
  ABSL_RETURN_IF_ERROR(field.RequireObject());
  ABSL_RETURN_IF_ERROR(RequireNeutral(field["function_call"], ""));
  ABSL_RETURN_IF_ERROR(RequireNeutral(field["audio"], ""));
  ABSL_ASSIGN_OR_RETURN(*message.mutable_role(), field["role"].Require<std::string>());
  // OpenAI's newer name for the role. Many templates would drop such a message without a word.
  if (message.role() == "developer") message.set_role("system");
  ABSL_ASSIGN_OR_RETURN(*message.mutable_name(), StringOrEmpty(field["name"]));
  ABSL_ASSIGN_OR_RETURN(*message.mutable_tool_call_id(), StringOrEmpty(field["tool_call_id"]));
  if (const JsonField content = field["content"]; content.is_set()) {
    ABSL_ASSIGN_OR_RETURN(*message.mutable_content(), ReadContent(content));
  } else if (message.role() == "user" || message.role() == "system") {
    // Most likely the key is misspelled, and the model would answer an empty question.
    return content.Error("is required");
  }
  for (const std::string_view name : {"reasoning", "reasoning_content"}) {
    if (!field[name].is_set()) continue;
    ABSL_ASSIGN_OR_RETURN(*message.mutable_reasoning_content(), field[name].Require<std::string>());
  }
  return field["tool_calls"].ForEachItem(
      [&](const JsonField& call) { return ReadToolCall(call, *message.add_tool_calls()); });
}

absl::Status ReadConversation(const JsonField& body, v1::Conversation& conversation) {
  // A template writes its own BOS, and the tokenizer must not add a second.
  ABSL_RETURN_IF_ERROR(RequireNeutral(body["add_special_tokens"], "false"));
  if (!body["messages"].is_set()) return body["messages"].Error("is required");
  ABSL_RETURN_IF_ERROR(body["messages"].ForEachItem([&](const JsonField& message) {
    return ReadMessage(message, *conversation.add_messages());
  }));
  ABSL_RETURN_IF_ERROR(body["tools"].ForEachItem([&](const JsonField& tool) -> absl::Status {
    ABSL_RETURN_IF_ERROR(tool.RequireObject());
    conversation.add_tools_json(DumpJson(tool.value()));
    return absl::OkStatus();
  }));
  if (const JsonField kwargs = body["chat_template_kwargs"]; kwargs.is_set()) {
    ABSL_RETURN_IF_ERROR(kwargs.RequireObject());
    conversation.set_template_kwargs_json(DumpJson(kwargs.value()));
  }
  return Copy(body["add_generation_prompt"], conversation,
              &v1::Conversation::set_add_generation_prompt);
}

// Calls in the model's output are not parsed, so no request may expect one.
absl::Status RefuseToolCalls(const JsonField& body, bool has_tools) {
  const JsonField choice = body["tool_choice"];
  if (choice.is_set() && choice.value() != "auto") return RequireNeutral(choice, R"("none")");
  if (!has_tools) return absl::OkStatus();
  return body["tools"].Error(R"(is not supported, except with tool_choice "none")");
}

absl::Status ReadChatLogprobs(const JsonField& body, Sampling& sampling) {
  const JsonField top = body["top_logprobs"];
  ABSL_ASSIGN_OR_RETURN(const bool wanted, body["logprobs"].ValueOr(false));
  ABSL_ASSIGN_OR_RETURN(const int32_t count, top.ValueOr(0));
  if (count < 0 || count > kMaxLogprobs) {
    return top.Error(absl::StrCat("must be between 0 and ", kMaxLogprobs, ", not ", count));
  }
  if (!wanted && count != 0) return top.Error("needs logprobs to be true");
  if (wanted) sampling.set_logprobs(count);
  return absl::OkStatus();
}

absl::Status ReadOnePrompt(const JsonField& prompt, v1::GenerateRequest& request) {
  if (prompt.is_set() && prompt.value().is_array()) {
    return ReadTokenIds(prompt, *request.mutable_tokens()->mutable_ids());
  }
  ABSL_ASSIGN_OR_RETURN(*request.mutable_text(), prompt.Require<std::string>());
  return absl::OkStatus();
}

// Text or token ids, or a batch of one of these.
absl::Status ReadPrompt(const JsonField& prompt, v1::GenerateRequest& request) {
  const bool is_batch = prompt.is_set() && prompt.value().is_array() && !prompt.value().empty() &&
                        (prompt.value().front().is_string() || prompt.value().front().is_array());
  if (!is_batch) return ReadOnePrompt(prompt, request);
  if (prompt.value().size() > 1) {
    return prompt.Error("holds several prompts, which is not supported; send a request for each");
  }
  return prompt.ForEachItem([&](const JsonField& item) { return ReadOnePrompt(item, request); });
}

}  // namespace

absl::StatusOr<OpenAiCall<v1::ChatRequest>> ParseChatRequest(std::string_view body) {
  ABSL_ASSIGN_OR_RETURN(const Json document, ParseBody(body));
  const JsonField fields(document);
  OpenAiCall<v1::ChatRequest> call{.format = {.endpoint = Endpoint::kChat}};
  ABSL_RETURN_IF_ERROR(ReadCall(fields, call));
  ABSL_RETURN_IF_ERROR(ReadChatLogprobs(fields, *call.request.mutable_sampling()));
  ABSL_RETURN_IF_ERROR(ReadConversation(fields, *call.request.mutable_conversation()));
  ABSL_RETURN_IF_ERROR(RefuseToolCalls(fields, !call.request.conversation().tools_json().empty()));
  call.format.logprobs = call.request.sampling().has_logprobs();
  return call;
}

absl::StatusOr<OpenAiCall<v1::GenerateRequest>> ParseCompletionRequest(std::string_view body) {
  ABSL_ASSIGN_OR_RETURN(const Json document, ParseBody(body));
  const JsonField fields(document);
  OpenAiCall<v1::GenerateRequest> call{.format = {.endpoint = Endpoint::kCompletions}};
  Sampling& sampling = *call.request.mutable_sampling();
  sampling.set_max_tokens(kDefaultCompletionTokens);
  ABSL_RETURN_IF_ERROR(ReadCall(fields, call));
  ABSL_RETURN_IF_ERROR(Copy(fields["logprobs"], sampling, &Sampling::set_logprobs));
  ABSL_RETURN_IF_ERROR(ReadPrompt(fields["prompt"], call.request));
  ABSL_RETURN_IF_ERROR(Copy(fields["add_special_tokens"], call.request,
                            &v1::GenerateRequest::set_add_special_tokens));
  call.format.logprobs = sampling.has_logprobs();
  return call;
}

absl::StatusOr<v1::TokenizeRequest> ParseTokenizeRequest(std::string_view body) {
  ABSL_ASSIGN_OR_RETURN(const Json document, ParseBody(body));
  const JsonField fields(document);
  v1::TokenizeRequest request;
  ABSL_ASSIGN_OR_RETURN(*request.mutable_model(), StringOrEmpty(fields["model"]));
  if (fields["prompt"].is_set() == fields["messages"].is_set()) {
    return fields.Error("must have either prompt or messages");
  }
  if (fields["messages"].is_set()) {
    ABSL_RETURN_IF_ERROR(ReadConversation(fields, *request.mutable_conversation()));
    return request;
  }
  ABSL_ASSIGN_OR_RETURN(*request.mutable_text(), fields["prompt"].Require<std::string>());
  ABSL_RETURN_IF_ERROR(
      Copy(fields["add_special_tokens"], request, &v1::TokenizeRequest::set_add_special_tokens));
  return request;
}

absl::StatusOr<v1::DetokenizeRequest> ParseDetokenizeRequest(std::string_view body) {
  ABSL_ASSIGN_OR_RETURN(const Json document, ParseBody(body));
  const JsonField fields(document);
  v1::DetokenizeRequest request;
  ABSL_ASSIGN_OR_RETURN(*request.mutable_model(), StringOrEmpty(fields["model"]));
  if (!fields["tokens"].is_set()) return fields["tokens"].Error("is required");
  ABSL_RETURN_IF_ERROR(ReadTokenIds(fields["tokens"], *request.mutable_token_ids()));
  ABSL_RETURN_IF_ERROR(Copy(fields["skip_special_tokens"], request,
                            &v1::DetokenizeRequest::set_skip_special_tokens));
  return request;
}

}  // namespace baton
