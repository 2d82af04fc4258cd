// Resolves the samplers that most requests do without. Safe from any thread.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/text/tokenizer.h"

namespace baton {

// Nothing if all are off and the stages keep their order, which lets a worker take its fastest
// path. INVALID_ARGUMENT names the field at fault. `vocab_size` is the model's.
absl::StatusOr<std::optional<v1::SamplerChain>> ResolveSamplerChain(
    const v1::SamplingParams& params, const Tokenizer& tokenizer, int vocab_size);

}  // namespace baton
