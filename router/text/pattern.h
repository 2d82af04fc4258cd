// A tokenizer's literal or regular expression. The files are written for Oniguruma and matched here
// by PCRE2: where the two differ, the pattern is translated or refused. Immutable and thread-safe.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "router/text/tokenizer_spec.h"

namespace baton {

// Bytes [begin, end) of a text.
struct TextSpan {
  size_t begin = 0;
  size_t end = 0;
};

// What `tokenizers` counts as part of a word, outside the patterns of its files.
inline constexpr std::string_view kWordCharacters =
    R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control})";

class Pattern {
 public:
  static absl::StatusOr<Pattern> Compile(const PatternSpec& spec);

  // Replaces `matches` with those in `text`, which must be valid UTF-8, from left to right. Never
  // recurses. Fails only if the pattern backtracks out of bounds.
  absl::Status FindAll(std::string_view text, std::vector<TextSpan>& matches) const;

 private:
  struct Code;

  std::shared_ptr<const Code> code_;
};

}  // namespace baton
