// The keywords of JSON Schema that narrow one shape. Pure.
#pragma once

#include "absl/status/status.h"
#include "router/grammar/schema_shape.h"

namespace baton {

// Applies all of an object schema but $ref, allOf, anyOf and oneOf. As the standard says, keywords
// that it does not define are annotations.
absl::Status ApplyKeywords(const Subschema& schema, Shape& shape);

}  // namespace baton
