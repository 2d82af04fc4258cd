// Reads the stages of tokenizer.json: everything but its added tokens. Safe from any thread.
#pragma once

#include "absl/status/statusor.h"
#include "proto/json.h"
#include "router/text/tokenizer_spec.h"

namespace baton {

// Errors name the section at fault, but not the file.
absl::StatusOr<TokenizerSpec> ReadTokenizerStages(const Json& file);

}  // namespace baton
