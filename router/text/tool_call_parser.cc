#include "router/text/tool_call_parser.h"

#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "proto/json.h"

namespace baton {
namespace {

// The keys and values of a valid object, by turns, as they are spelled.
std::vector<std::string_view> SplitMembers(std::string_view object) {
  std::vector<std::string_view> parts;
  JsonNesting nesting;
  size_t begin = 1;
  for (size_t i = 0; i < object.size(); ++i) {
    nesting.Take(object[i]);
    const bool parts_members =
        nesting.depth() == 1 && !nesting.in_string() && (object[i] == ':' || object[i] == ',');
    if (!parts_members && nesting.depth() > 0) continue;
    parts.push_back(absl::StripAsciiWhitespace(object.substr(begin, i - begin)));
    begin = i + 1;
  }
  return parts;
}

// Keeps the model's spelling, since writing a number anew could round it.
std::optional<std::string> ReadArguments(std::string_view value) {
  if (value == "null") return "{}";
  if (value.starts_with('{')) return std::string(value);
  if (!value.starts_with('"')) return std::nullopt;
  // Some models quote the object, as OpenAI's API does.
  std::string quoted = ParseJson(value, "arguments")->get<std::string>();
  const absl::StatusOr<Json> json = ParseJson(quoted, "arguments");
  if (!json.ok() || !json->is_object()) return std::nullopt;
  return quoted;
}

std::optional<ParsedAnswer::Call> ReadCall(std::string_view object, const ToolOptions& options) {
  const absl::StatusOr<Json> json = ParseJson(object, "a call");
  if (!json.ok()) return std::nullopt;
  const Json* name = FindMember(*json, "name");
  if (name == nullptr || !name->is_string() || !options.names.contains(name->get<std::string>())) {
    return std::nullopt;
  }
  std::optional<std::string> arguments;
  const std::vector<std::string_view> parts = SplitMembers(object);
  for (size_t i = 0; i + 1 < parts.size(); i += 2) {
    const std::string_view key = parts[i];
    if (key == R"("name")" || key == R"("id")" || key == R"("type")") continue;
    // Any other member would be lost.
    if (arguments.has_value() || (key != R"("arguments")" && key != R"("parameters")")) {
      return std::nullopt;
    }
    arguments = ReadArguments(parts[i + 1]);
    if (!arguments.has_value()) return std::nullopt;
  }
  return ParsedAnswer::Call{name->get<std::string>(), std::move(arguments).value_or("{}")};
}

}  // namespace

bool JsonNesting::Take(char byte) {
  if (in_string_) {
    const bool is_escaped = std::exchange(escaped_, false);
    if (!is_escaped && byte == '\\') escaped_ = true;
    if (!is_escaped && byte == '"') in_string_ = false;
    return byte != '\n';
  }
  if (byte == '"') in_string_ = true;
  if (byte == '{' || byte == '[') ++depth_;
  if (byte == '}' || byte == ']') --depth_;
  return absl::ascii_isalnum(byte) || absl::StrContains("\"{}[]:,.+- \t\r\n", byte);
}

void ToolCallParser::Push(std::string_view text, ParsedAnswer& out) {
  for (const char byte : text) Take(byte, out);
}

void ToolCallParser::Finish(ParsedAnswer& out) {
  if (follows_call_ && absl::StripAsciiWhitespace(held_).empty()) held_.clear();
  out.text += std::exchange(held_, {});
}

void ToolCallParser::Take(char byte, ParsedAnswer& out) {
  switch (state_) {
    case State::kText:
      return TakeText(byte, out);
    case State::kBeforeList:
    case State::kBeforeObject:
      if (absl::ascii_isspace(byte)) {
        held_ += byte;
      } else if (state_ == State::kBeforeList && options_->format->list_opener.starts_with(byte)) {
        held_ += byte;
        state_ = State::kBeforeObject;
      } else if (state_ == State::kBeforeObject && byte == '{') {
        BeginObject(out);
      } else {
        Release(out);
        TakeText(byte, out);
      }
      return;
    case State::kObject:
      return TakeObject(byte, out);
    case State::kAfterObject:
      return TakeAfterObject(byte, out);
    case State::kDone:
      return;
  }
}

void ToolCallParser::TakeText(char byte, ParsedAnswer& out) {
  const ToolFormat& format = *options_->format;
  if (num_matched_ > 0 && byte != format.opener[num_matched_]) Release(out);
  if (byte == '{' && format.bare && !has_text_) return BeginObject(out);
  held_ += byte;
  if (byte != format.opener[num_matched_]) {
    if (!absl::ascii_isspace(byte)) Release(out);
  } else if (++num_matched_ == format.opener.size()) {
    num_matched_ = 0;
    state_ = format.list_opener.empty() ? State::kBeforeObject : State::kBeforeList;
  }
}

void ToolCallParser::BeginObject(ParsedAnswer& out) {
  state_ = State::kObject;
  object_offset_ = held_.size();
  nesting_ = {};
  TakeObject('{', out);
}

void ToolCallParser::TakeObject(char byte, ParsedAnswer& out) {
  // Giving up early lets a call that follows a broken one be found.
  if (!nesting_.Take(byte)) {
    Release(out);
    return TakeText(byte, out);
  }
  held_ += byte;
  if (nesting_.depth() > 0) return;
  std::optional<ParsedAnswer::Call> call =
      ReadCall(std::string_view(held_).substr(object_offset_), *options_);
  if (!call.has_value()) return Release(out);
  out.calls.push_back(*std::move(call));
  held_.clear();
  follows_call_ = true;
  state_ = options_->parallel ? State::kAfterObject : State::kDone;
}

// The closer is optional, since it may be a stop string, and models leave it out.
void ToolCallParser::TakeAfterObject(char byte, ParsedAnswer& out) {
  const ToolFormat& format = *options_->format;
  if (num_matched_ == 0 && absl::ascii_isspace(byte)) {
    held_ += byte;
  } else if (num_matched_ == 0 && format.separator.starts_with(byte)) {
    held_ += byte;
    state_ = State::kBeforeObject;
  } else if (format.closer.substr(num_matched_).starts_with(byte)) {
    held_ += byte;
    if (++num_matched_ < format.closer.size()) return;
    held_.clear();
    num_matched_ = 0;
    state_ = State::kText;
  } else {
    // What began like the closer may be the next opener.
    const std::string_view begun = format.closer.substr(0, std::exchange(num_matched_, 0));
    held_.resize(held_.size() - begun.size());
    state_ = State::kText;
    Push(begun, out);
    Take(byte, out);
  }
}

void ToolCallParser::Release(ParsedAnswer& out) {
  out.text += held_;
  held_.clear();
  num_matched_ = 0;
  state_ = State::kText;
  has_text_ = true;
  follows_call_ = false;
}

}  // namespace baton
