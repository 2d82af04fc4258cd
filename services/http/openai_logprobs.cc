#include "services/http/openai_logprobs.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/sampler_chain.h"
#include "services/http/json_text.h"

namespace baton {
namespace {

// The shortest decimal that reads back as the same float.
void AppendLogprob(float logprob, std::string& out) {
  std::array<char, 32> digits;
  const float finite = FiniteLogprob(logprob);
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
void AppendTopByName(const v1::PositionLogprobs& position, int num_top, bool as_ids,
                     std::string& out) {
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
  std::ranges::for_each(position.top() | std::views::take(num_top), add);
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

// The prompt's own token, and then the alternatives. Its rank is known only if it is among them.
void AppendTopById(const v1::PositionLogprobs& position, int num_top, bool as_ids,
                   std::string& out) {
  const auto add = [&](const v1::TokenLogprob& token) {
    absl::StrAppend(&out, "\"", token.token_id(), R"(":{"logprob":)");
    AppendLogprob(token.logprob(), out);
    const auto& top = position.top();
    const auto found = std::ranges::find(top, token.token_id(), &v1::TokenLogprob::token_id);
    absl::StrAppend(&out, R"(,"rank":)",
                    found == top.end() ? "null" : absl::StrCat(found - top.begin() + 1),
                    R"(,"decoded_token":)");
    AppendJsonString(CompletionTokenName(token, as_ids), out);
    out += '}';
  };
  out += '{';
  add(position.chosen());
  for (const v1::TokenLogprob& token : position.top() | std::views::take(num_top)) {
    if (token.token_id() == position.chosen().token_id()) continue;
    out += ',';
    add(token);
  }
  out += '}';
}

// A column of the completions shape.
struct Column {
  const v1::TokenLogprob* token = nullptr;
  // Null for a prompt's first token, which nothing predicts.
  const v1::PositionLogprobs* position = nullptr;
  int num_top = 0;
};

}  // namespace

int TextOffsets::Advance(std::string_view token_bytes) {
  const auto continues = [this](unsigned char byte) {
    return missing_bytes_ > 0 && std::countl_one(byte) == 1;
  };
  const int start = num_characters_ - (!token_bytes.empty() && continues(token_bytes[0]) ? 1 : 0);
  for (const unsigned char byte : token_bytes) {
    if (continues(byte)) {
      --missing_bytes_;
    } else {
      // A lead byte has one high bit for each byte of its character.
      ++num_characters_;
      missing_bytes_ = std::max(std::countl_one(byte) - 1, 0);
    }
  }
  return start;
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

void AppendCompletionLogprobs(const v1::Choice& choice, ScoredPrompt echo, bool as_ids,
                              TextOffsets& offsets, std::string& out) {
  std::vector<Column> columns;
  v1::TokenLogprob first;
  if (echo.prompt != nullptr) {
    first.set_token_id(echo.prompt->token_ids.front());
    first.set_token_bytes(echo.prompt->first_token_bytes);
    columns.push_back({&first});
    for (const v1::PositionLogprobs& position : choice.prompt_logprobs()) {
      columns.push_back({&position.chosen(), &position, echo.num_top});
    }
  }
  for (const v1::PositionLogprobs& position : choice.logprobs()) {
    columns.push_back({&position.chosen(), &position, position.top_size()});
  }
  out += R"({"tokens":)";
  AppendJsonArray(columns, out, [&](const Column& column) {
    AppendJsonString(CompletionTokenName(*column.token, as_ids), out);
  });
  out += R"(,"token_logprobs":)";
  AppendJsonArray(columns, out, [&](const Column& column) {
    if (column.position != nullptr) return AppendLogprob(column.token->logprob(), out);
    out += "null";
  });
  out += R"(,"top_logprobs":)";
  AppendJsonArray(columns, out, [&](const Column& column) {
    if (column.position != nullptr) {
      return AppendTopByName(*column.position, column.num_top, as_ids, out);
    }
    out += "null";
  });
  out += R"(,"text_offset":)";
  AppendJsonArray(columns, out, [&](const Column& column) {
    absl::StrAppend(&out, offsets.Advance(column.token->token_bytes()));
  });
  out += '}';
}

void AppendPromptLogprobs(const v1::Choice& choice, int num_top, bool as_ids, std::string& out) {
  out += "[null";
  for (const v1::PositionLogprobs& position : choice.prompt_logprobs()) {
    out += ',';
    AppendTopById(position, num_top, as_ids, out);
  }
  out += ']';
}

}  // namespace baton
