// Python's two ways to fill in a string: the `%` operator and str.format. Safe from any thread.
#pragma once

#include "absl/status/statusor.h"
#include "router/text/jinja/budget.h"
#include "router/text/jinja/builtins.h"
#include "router/text/jinja/text.h"
#include "router/text/jinja/value.h"

namespace baton::jinja {

// `format % values`, with the conversions s, r, d, i, x, X, o, e, f and g, and the flags "-+ 0".
absl::StatusOr<Value> FormatPercent(const Text& format, const Value& values, Budget& budget);

// `format.format(...)`, with fields such as {}, {0}, {name}, {!r} and {:>8.2f}.
absl::StatusOr<Value> FormatBraces(const Text& format, const Arguments& arguments, Budget& budget);

}  // namespace baton::jinja
