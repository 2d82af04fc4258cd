#include "router/grammar/ebnf.h"

#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace baton {
namespace ebnf {
namespace {

std::string InClass(char32_t character) {
  if (character < 0x80 && absl::ascii_isalnum(character)) return {static_cast<char>(character)};
  const auto number = static_cast<uint32_t>(character);
  return character <= 0xFFFF ? absl::StrFormat("\\u%04x", number)
                             : absl::StrFormat("\\U%08x", number);
}

}  // namespace

std::string Literal(std::string_view text) {
  std::string literal = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') literal += '\\';
    literal += absl::ascii_iscntrl(byte) ? InClass(byte) : std::string(1, byte);
  }
  return literal + '"';
}

// XGrammar compiles a long repeat of a wide class fifty times faster in the negative form.
std::string AnyOf(const CharSet& chars) {
  const bool negative = chars.HasAllBeyondAscii();
  const CharSet listed = negative ? chars.Complement() : chars.Without({{0xD800, 0xDFFF}});
  std::string text = negative ? "[^" : "[";
  for (const auto [first, last] : listed.runs()) {
    text += InClass(first);
    if (last > first) absl::StrAppend(&text, "-", InClass(last));
  }
  return text + ']';
}

std::string Choice(std::span<const std::string> expressions) {
  if (expressions.size() == 1) return expressions.front();
  return absl::StrCat("(", absl::StrJoin(expressions, " | "), ")");
}

std::string Repeat(std::string_view expression, int min, int max) {
  if (max == 0) return kEmpty;
  if (min == 1 && max == 1) return std::string(expression);
  // A class must stay bare to be recognised. AnyOf writes no bracket inside one.
  const bool is_class =
      expression.starts_with('[') && expression.find(']') == expression.size() - 1;
  std::string text = is_class ? std::string(expression) : absl::StrCat("(", expression, ")");
  if (max == kUnbounded) return text + (min == 0 ? "*" : absl::StrCat("{", min, ",}"));
  return text + (max == 1 ? "?" : absl::StrCat("{", min, ",", max, "}"));
}

}  // namespace ebnf

RuleSet::RuleSet(std::string text) : text_(std::move(text)) {
  if (!text_.empty()) text_ += '\n';
}

std::string RuleSet::Add(const std::string& body) {
  const auto [entry, is_new] = names_.try_emplace(body);
  if (is_new) {
    entry->second = NewName();
    Define(entry->second, body);
  }
  return entry->second;
}

std::string RuleSet::NewName() { return absl::StrCat("baton-", num_names_++); }

void RuleSet::Define(std::string_view name, std::string_view body) {
  absl::StrAppend(&text_, name, " ::= ", body, "\n");
}

absl::Status RuleSet::CheckSize(std::string_view what, size_t more_bytes) const {
  if (text_.size() + more_bytes <= kMaxGrammarBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(what, " is too large: its grammar has more than ", kMaxGrammarBytes, " bytes"));
}

}  // namespace baton
