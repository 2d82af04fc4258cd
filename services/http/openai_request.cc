#include "services/http/openai_request.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/json.h"
#include "router/sampling_params.h"
#include "router/text/chat_template.h"
#include "services/http/json_field.h"
#include "services/http/message_fields.h"
#include "services/http/openai_sampling.h"
#include "services/http/openai_structure.h"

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
    {"documents", "[]"},
    {"function_call", R"("none")"},
    {"functions", "[]"},
    {"guided_whitespace_pattern"},
    {"kv_transfer_params"},
    {"logits_processors", "[]"},
    {"mm_processor_kwargs", "{}"},
    {"modalities", R"(["text"])"},
    {"moderation"},
    {"prediction"},
    {"prompt_embeds"},
    {"reasoning_effort"},
    {"return_token_strs", "false"},
    {"spaces_between_special_tokens", "true"},
    {"store", "false"},
    {"structural_tag"},
    {"suffix", R"("")"},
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

// The fields that the router carries out itself.
absl::Status ReadChoicePlan(const JsonField& body, Sampling& sampling) {
  const auto copy = [&](std::string_view name, auto set) {
    return Copy(body[name], sampling, set);
  };
  ABSL_RETURN_IF_ERROR(copy("best_of", &Sampling::set_best_of));
  ABSL_RETURN_IF_ERROR(copy("use_beam_search", &Sampling::set_use_beam_search));
  ABSL_RETURN_IF_ERROR(copy("length_penalty", &Sampling::set_length_penalty));
  ABSL_RETURN_IF_ERROR(copy("early_stopping", &Sampling::set_early_stopping));
  ABSL_RETURN_IF_ERROR(copy("prompt_logprobs", &Sampling::set_prompt_logprobs));
  return copy("truncate_prompt_tokens", &Sampling::set_truncate_prompt_tokens);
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
  Sampling& sampling = *call.request.mutable_sampling();
  ABSL_RETURN_IF_ERROR(ReadSampling(body, sampling));
  ABSL_RETURN_IF_ERROR(ReadChoicePlan(body, sampling));
  ABSL_RETURN_IF_ERROR(ReadStructuredOutput(body, sampling));
  if (sampling.has_n()) call.format.choices_per_prompt = sampling.n();
  if (sampling.has_prompt_logprobs()) call.format.prompt_logprobs = sampling.prompt_logprobs();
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

absl::Status ReadTemplateKwargs(const JsonField& body, v1::Conversation& conversation) {
  const JsonField field = body["chat_template_kwargs"];
  ABSL_ASSIGN_OR_RETURN(const bool continues, body[kContinueFinalMessage].ValueOr(false));
  if (field.is_set()) {
    ABSL_RETURN_IF_ERROR(field.RequireObject());
  } else if (!continues) {
    return absl::OkStatus();
  }
  Json kwargs = field.is_set() ? field.value() : Json::object();
  if (continues) kwargs[std::string(kContinueFinalMessage)] = true;
  conversation.set_template_kwargs_json(DumpJson(kwargs));
  return absl::OkStatus();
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
  ABSL_RETURN_IF_ERROR(ReadTemplateKwargs(body, conversation));
  return Copy(body["add_generation_prompt"], conversation,
              &v1::Conversation::set_add_generation_prompt);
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

// Into a GenerateRequest or a Prompt.
template <typename Holder>
absl::Status ReadOnePrompt(const JsonField& prompt, Holder& holder) {
  if (prompt.is_set() && prompt.value().is_array()) {
    return ReadTokenIds(prompt, *holder.mutable_tokens()->mutable_ids());
  }
  ABSL_ASSIGN_OR_RETURN(*holder.mutable_text(), prompt.Require<std::string>());
  return absl::OkStatus();
}

// Text or token ids, or a batch of these.
absl::Status ReadPrompt(const JsonField& prompt, v1::GenerateRequest& request) {
  const bool is_batch = prompt.is_set() && prompt.value().is_array() && !prompt.value().empty() &&
                        (prompt.value().front().is_string() || prompt.value().front().is_array());
  if (!is_batch) return ReadOnePrompt(prompt, request);
  return prompt.ForEachItem([&](const JsonField& item) {
    return prompt.value().size() == 1
               ? ReadOnePrompt(item, request)
               : ReadOnePrompt(item, *request.mutable_batch()->add_prompts());
  });
}

// With echo, logprobs cover the prompt too.
absl::Status ReadEcho(const JsonField& body, OpenAiCall<v1::GenerateRequest>& call) {
  ABSL_RETURN_IF_ERROR(Copy(body["echo"], call.request, &v1::GenerateRequest::set_echo));
  Sampling& sampling = *call.request.mutable_sampling();
  if (!call.request.echo() || !sampling.has_logprobs()) return absl::OkStatus();
  call.format.echo_logprobs = sampling.logprobs();
  // A negative number is left for the router to refuse.
  if (sampling.prompt_logprobs() >= 0) {
    sampling.set_prompt_logprobs(std::max(sampling.prompt_logprobs(), sampling.logprobs()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<OpenAiCall<v1::ChatRequest>> ParseChatRequest(std::string_view body) {
  ABSL_ASSIGN_OR_RETURN(const Json document, ParseBody(body));
  const JsonField fields(document);
  OpenAiCall<v1::ChatRequest> call{.format = {.endpoint = Endpoint::kChat}};
  ABSL_RETURN_IF_ERROR(ReadCall(fields, call));
  ABSL_RETURN_IF_ERROR(ReadChatLogprobs(fields, *call.request.mutable_sampling()));
  ABSL_RETURN_IF_ERROR(ReadConversation(fields, *call.request.mutable_conversation()));
  ABSL_RETURN_IF_ERROR(ReadToolChoice(fields, call.request));
  ABSL_RETURN_IF_ERROR(RequireNeutral(fields["echo"], "false"));
  ABSL_ASSIGN_OR_RETURN(call.format.reasoning, fields["include_reasoning"].ValueOr(true));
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
  ABSL_RETURN_IF_ERROR(ReadEcho(fields, call));
  ABSL_RETURN_IF_ERROR(Copy(fields["add_special_tokens"], call.request,
                            &v1::GenerateRequest::set_add_special_tokens));
  call.format.logprobs = sampling.has_logprobs();
  return call;
}

absl::StatusOr<v1::TokenizeRequest> ParseTokenizeRequest(std::string_view body) {
  ABSL_ASSIGN_OR_RETURN(const Json document, ParseBody(body));
  const JsonField fields(document);
  ABSL_RETURN_IF_ERROR(RequireNeutral(fields["truncate_prompt_tokens"], ""));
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
