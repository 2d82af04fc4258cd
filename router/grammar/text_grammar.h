// The grammar of the texts that a regular expression matches, bare or as JSON strings. Pure.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "router/grammar/ebnf.h"
#include "router/grammar/regex.h"

namespace baton {

// Each returns an expression.
std::string WriteText(const Regex& regex, RuleSet& rules);

// With its quotes. Inside a repeat that has an upper limit, it allows escapes only where nothing
// else would do: with them, XGrammar takes a thousand times as long over each mask.
std::string WriteJsonString(const Regex& regex, RuleSet& rules);

// JSON strings that equal none of `names`, however they are spelled.
std::string WriteJsonStringExcept(std::span<const std::string> names, RuleSet& rules);

enum class LengthFit : uint8_t { kDone, kNoneLeft, kTooComplex };

// Leaves `regex` only the texts of `min` to `max` characters. That works if it has no others, or if
// just one of its parts varies in length, as a repeat.
LengthFit LimitLength(Regex& regex, int min, int max);

}  // namespace baton
