// What router and worker agree on about Sampler.grammar.
#pragma once

#include <string_view>

namespace baton {

// The rule that the output must match. It is not "root", since a user's own rules may be part of
// the grammar, and have one of that name.
inline constexpr std::string_view kGrammarStart = "baton-start";

}  // namespace baton
