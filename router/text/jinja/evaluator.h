// Runs a syntax tree. It changes nothing that it is given, so threads may share all of that.
#pragma once

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "router/text/jinja/budget.h"
#include "router/text/jinja/syntax_tree.h"
#include "router/text/jinja/text.h"
#include "router/text/jinja/value.h"

namespace baton::jinja {

// An error names the line, unless it is the template's own message from raise_exception.
absl::StatusOr<Text> Evaluate(const Body& body, const Dict& variables, const Limits& limits,
                              absl::Time now);

}  // namespace baton::jinja
