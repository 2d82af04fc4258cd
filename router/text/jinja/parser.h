// Turns the source of a template into its syntax tree. Safe from any thread.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "router/text/jinja/syntax_tree.h"

namespace baton::jinja {

// An error names the line. Tags that involve other files, such as `include`, are errors too.
absl::StatusOr<Body> Parse(std::string_view source);

}  // namespace baton::jinja
