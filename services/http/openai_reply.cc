#include "services/http/openai_reply.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "services/http/json_text.h"

namespace baton {
namespace {

constexpr std::string_view kEndOfStream = "data: [DONE]\n\n";
// OpenAI's stand-in for a token that has no chance, as JSON has no infinity.
constexpr float kImpossibleLogprob = -9999;

void AppendIds(std::span<const int32_t> ids, std::string& out) {
  absl::StrAppend(&out, "[", absl::StrJoin(ids, ","), "]");
}

// The shortest decimal that reads back as the same float.
void AppendLogprob(float logprob, std::string& out) {
  std::array<char, 32> digits;
  const float finite = std::isfinite(logprob) ? logprob : kImpossibleLogprob;
  out.append(digits.data(), std::to_chars(digits.begin(), digits.end(), finite).ptr);
}

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    utf8proc_int32_t code_point = 0;
    const utf8proc_ssize_t size = utf8proc_iterate(
        reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code_point);
    if (size <= 0) return false;
    text.remove_prefix(size);
  }
  return true;
}

std::string IdName(const v1::TokenLogprob& token) {
  return absl::StrCat("token_id:", token.token_id());
}

// Completions have no bytes field. As at OpenAI, part of a character is spelled "bytes:\xe2\x80".
std::string CompletionTokenName(const v1::TokenLogprob& token, bool as_id) {
  if (as_id) return IdName(token);
  if (IsUtf8(token.token_bytes())) return std::string(token.token_bytes());
  std::string name = "bytes:";
  for (const unsigned char byte : token.token_bytes()) {
    absl::StrAppend(&name, "\\x", absl::Hex(byte, absl::kZeroPad2));
  }
  return name;
}

// The alternatives and then the chosen token, by name. Of equal names the first is kept.
void AppendTopByName(const v1::PositionLogprobs& position, bool as_ids, std::string& out) {
  std::vector<std::string> names;
  const auto add = [&](const v1::TokenLogprob& token) {
    std::string name = CompletionTokenName(token, as_ids);
    if (std::ranges::find(names, name) != names.end()) return;
    out += names.empty() ? '{' : ',';
    AppendJsonString(name, out);
    out += ':';
    AppendLogprob(token.logprob(), out);
    names.push_back(std::move(name));
  };
  std::ranges::for_each(position.top(), add);
  add(position.chosen());
  out += '}';
}

// Leaves the object open.
void BeginChatToken(const v1::TokenLogprob& token, bool as_id, std::string& out) {
  out += R"({"token":)";
  AppendJsonString(as_id ? IdName(token) : token.token_bytes(), out);
  out += R"(,"logprob":)";
  AppendLogprob(token.logprob(), out);
  out += R"(,"bytes":)";
  AppendJsonArray(token.token_bytes(), out,
                  [&](unsigned char byte) { absl::StrAppend(&out, int{byte}); });
}

void AppendChatLogprobs(const v1::Choice& choice, bool as_ids, std::string& out) {
  out += R"({"content":)";
  AppendJsonArray(choice.logprobs(), out, [&](const v1::PositionLogprobs& position) {
    BeginChatToken(position.chosen(), as_ids, out);
    out += R"(,"top_logprobs":)";
    AppendJsonArray(position.top(), out, [&](const v1::TokenLogprob& token) {
      BeginChatToken(token, as_ids, out);
      out += '}';
    });
    out += '}';
  });
  out += R"(,"refusal":null})";
}

void AppendFinish(const v1::Choice& choice, std::string& out) {
  if (choice.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) {
    out += R"(,"finish_reason":null)";
    return;
  }
  const bool stopped = choice.finish_reason() == v1::FINISH_REASON_STOP;
  absl::StrAppend(&out, R"(,"finish_reason":")", stopped ? "stop" : "length",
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

int ReplyWriter::ChoiceState::Advance(std::string_view token_bytes) {
  const auto continues = [this](unsigned char byte) {
    return missing_bytes > 0 && std::countl_one(byte) == 1;
  };
  const int start = num_characters - (!token_bytes.empty() && continues(token_bytes[0]) ? 1 : 0);
  for (const unsigned char byte : token_bytes) {
    if (continues(byte)) {
      --missing_bytes;
    } else {
      // A lead byte has one high bit for each byte of its character.
      ++num_characters;
      missing_bytes = std::max(std::countl_one(byte) - 1, 0);
    }
  }
  return start;
}

void ReplyWriter::Append(const v1::Completion& completion, std::span<const int32_t> prompt,
                         std::string& out) {
  prompt_ = prompt;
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
  if (format_.endpoint == Endpoint::kChat) AppendPromptIds(out);
  AppendUsage(completion.usage(), out);
  out += '}';
}

void ReplyWriter::AppendEvents(const v1::Completion& delta, std::string& out) {
  if (event_opening_.empty()) event_opening_ = absl::StrCat("data: ", Opening(delta), "[");
  // One event per choice, because most clients read only choices[0].
  for (const v1::Choice& choice : delta.choices()) {
    if (format_.endpoint == Endpoint::kChat && !StateOf(choice).started) {
      AppendRoleEvent(choice.index(), out);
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

void ReplyWriter::AppendRoleEvent(int index, std::string& out) const {
  absl::StrAppend(&out, event_opening_, R"({"index":)", index,
                  R"(,"delta":{"role":"assistant","content":""},"logprobs":null,)"
                  R"("finish_reason":null}])");
  AppendPromptIds(out);
  EndEvent(out);
}

void ReplyWriter::EndEvent(std::string& out) const {
  if (format_.include_usage && format_.continuous_usage) {
    BeginUsage(std::ssize(prompt_), num_streamed_tokens_, out);
    out += '}';
  }
  out += "}\n\n";
}

void ReplyWriter::AppendChoice(const v1::Choice& choice, std::string& out) {
  const bool is_chat = format_.endpoint == Endpoint::kChat;
  const bool is_first = !std::exchange(StateOf(choice).started, true);
  absl::StrAppend(&out, R"({"index":)", choice.index());
  if (is_chat) {
    out += format_.stream ? R"(,"delta":{"content":)"
                          : R"(,"message":{"role":"assistant","refusal":null,"content":)";
    AppendJsonString(choice.text(), out);
    out += '}';
  } else {
    out += R"(,"text":)";
    AppendJsonString(choice.text(), out);
    if (is_first) AppendPromptIds(out);
  }
  out += R"(,"logprobs":)";
  if (!format_.logprobs) {
    out += "null";
  } else if (is_chat) {
    AppendChatLogprobs(choice, format_.tokens_as_ids, out);
  } else {
    AppendCompletionLogprobs(choice, out);
  }
  if (format_.token_ids) {
    out += R"(,"token_ids":)";
    AppendIds(choice.token_ids(), out);
  }
  AppendFinish(choice, out);
  out += '}';
}

void ReplyWriter::AppendCompletionLogprobs(const v1::Choice& choice, std::string& out) {
  ChoiceState& state = StateOf(choice);
  out += R"({"tokens":)";
  AppendJsonArray(choice.logprobs(), out, [&](const v1::PositionLogprobs& position) {
    AppendJsonString(CompletionTokenName(position.chosen(), format_.tokens_as_ids), out);
  });
  out += R"(,"token_logprobs":)";
  AppendJsonArray(choice.logprobs(), out, [&](const v1::PositionLogprobs& position) {
    AppendLogprob(position.chosen().logprob(), out);
  });
  out += R"(,"top_logprobs":)";
  AppendJsonArray(choice.logprobs(), out, [&](const v1::PositionLogprobs& position) {
    AppendTopByName(position, format_.tokens_as_ids, out);
  });
  out += R"(,"text_offset":)";
  AppendJsonArray(choice.logprobs(), out, [&](const v1::PositionLogprobs& position) {
    absl::StrAppend(&out, state.Advance(position.chosen().token_bytes()));
  });
  out += '}';
}

void ReplyWriter::AppendPromptIds(std::string& out) const {
  if (!format_.token_ids) return;
  out += R"(,"prompt_token_ids":)";
  AppendIds(prompt_, out);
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
                  R"(,"owned_by":"baton","max_model_len":)", model.max_model_len(), "}");
  return out;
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
