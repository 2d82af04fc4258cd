// Checks a Submit's sampler, and turns it into what the executor needs. Pure functions.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "worker/scheduler/sequence.h"

namespace baton {

// Fills in the sampling of a request that has its tokens and stop tokens. INVALID_ARGUMENT names
// the field at fault.
absl::Status ParseSampler(const v1::Sampler& sampler, int vocab_size, SequenceRequest& request);

// INVALID_ARGUMENT, naming `field`, if a token is outside the vocabulary.
absl::Status CheckTokens(std::string_view field, std::span<const int32_t> tokens, int vocab_size);

}  // namespace baton
