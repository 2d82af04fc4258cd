// Reads the sampling fields of a body of OpenAI's API. Safe from any thread.
#pragma once

#include "absl/status/status.h"
#include "baton/v1/inference.pb.h"
#include "services/http/json_field.h"

namespace baton {

// All that choose a token or end a choice, but for logprobs, which the two endpoints spell
// differently. Types are checked here, and ranges by the router.
absl::Status ReadSampling(const JsonField& body, v1::SamplingParams& sampling);

// One of those: an object from token ids to biases.
absl::Status ReadLogitBias(const JsonField& field, v1::SamplingParams& sampling);

}  // namespace baton
