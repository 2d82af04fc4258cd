// Cuts a template into tokens, and applies Jinja's white-space rules with trim_blocks and
// lstrip_blocks on, as transformers sets them. Safe from any thread.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace baton::jinja {

struct Token {
  enum class Type {
    // What lies outside any tag.
    kText,
    kName,
    kString,
    kInteger,
    kFloat,
    // An operator, a bracket, or one of "{{", "}}", "{%" and "%}".
    kSymbol,
    kEnd,
  };

  Type type = Type::kEnd;
  // A string has its escapes resolved, and a number has no underscores.
  std::string text;
  int line = 0;
};

// The last token is kEnd. Every kind of line ending becomes "\n", and a final one is dropped.
absl::StatusOr<std::vector<Token>> Tokenize(std::string_view source);

absl::Status ErrorAtLine(int line, std::string_view message);

}  // namespace baton::jinja
