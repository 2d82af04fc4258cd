// Reads the fields that give an OpenAI reply a structure. Safe from any thread.
#pragma once

#include "absl/status/status.h"
#include "baton/v1/inference.pb.h"
#include "services/http/json_field.h"

namespace baton {

// From `response_format`, vLLM's `structured_outputs`, or its older `guided_` fields.
absl::Status ReadStructuredOutput(const JsonField& body, v1::SamplingParams& sampling);

absl::Status ReadToolChoice(const JsonField& body, v1::ChatRequest& request);

}  // namespace baton
