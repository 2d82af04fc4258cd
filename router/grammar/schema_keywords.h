// The keywords of JSON Schema that narrow one shape. Pure.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "router/grammar/schema_shape.h"

namespace baton {

// Applies all of an object schema but $ref, allOf, anyOf and oneOf. As the standard says, keywords
// that it does not define are annotations.
absl::Status ApplyKeywords(const Subschema& schema, Shape& shape);

// How much of an object schema that reads and keeps: one for each keyword, property and value, and
// more for long strings.
int64_t WeightOfKeywords(const Json& schema);

}  // namespace baton
