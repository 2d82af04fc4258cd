// Rotary position embeddings: from a config to frequencies, and from those to the table that
// RopeStore reads. Safe from any thread.
//
// The arithmetic is in float wherever transformers' is. An angle is a frequency times a position,
// so a more exact frequency would drift away from the one that the model was trained with.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "worker/checkpoint/config.h"
#include "worker/model/model_spec.h"

namespace baton {

// Sets spec.rope from either layout: rope_theta beside rope_scaling, or rope_parameters alone.
// Expects spec.head_dim, and max_position_embeddings in spec.max_context, which it stretches.
absl::Status ReadRope(const Config& config, ModelSpec& spec);

// The rows of RopeStoreArgs::cos_sin for `count` positions from `first`.
std::vector<float> RopeTable(const RopeSpec& rope, int first, int count);

}  // namespace baton
