// The grammar of JSON texts that fit a schema. Every text that it allows is valid;
// docs/structured-output.md lists the valid ones that it leaves out. Pure.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/json.h"
#include "router/grammar/ebnf.h"
#include "router/grammar/schema_shape.h"

namespace baton {

// An expression for the values of `types` that fit. INVALID_ARGUMENT gives the path of the keyword
// at fault, starting with `what`.
absl::StatusOr<std::string> WriteSchema(const Json& schema, std::string_view what, RuleSet& rules,
                                        JsonTypes types = kAnyType);

// What may stand between two of JSON's tokens. It is bounded, or a model could write nothing else.
std::string WriteJsonSpace(RuleSet& rules);

}  // namespace baton
