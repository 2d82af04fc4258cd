// Regular expressions as JavaScript and Python both write them, less what no grammar can express.
// Pure.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "router/grammar/char_set.h"

namespace baton {

struct Regex {
  // ParseRegex leaves none of the last two.
  enum class Kind : uint8_t { kSequence, kChoice, kRepeat, kChars, kStart, kEnd };

  static Regex Chars(CharSet chars);
  static Regex Repeat(Regex part, int min, int max);

  Kind kind = Kind::kSequence;
  std::vector<Regex> parts;  // A repeat has one.
  CharSet chars;             // Not empty.
  int min = 0;
  int max = 0;
};

enum class RegexMatch : uint8_t {
  kWhole,
  // As JSON Schema's patterns do: any text may stand beside an end that has no anchor.
  kAnywhere,
};

// The result is of whole texts. INVALID_ARGUMENT names `what`, the construct and its offset.
absl::StatusOr<Regex> ParseRegex(std::string_view pattern, RegexMatch match, std::string_view what);

}  // namespace baton
