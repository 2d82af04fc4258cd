// Rotary position embeddings: from a config to frequencies, and from those to the table that
// RopeStore reads. Safe from any thread.
//
// The arithmetic is in float wherever transformers' is. An angle is a frequency times a position,
// so a more exact frequency would drift away from the one that the model was trained with.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "worker/checkpoint/config.h"
#include "worker/model/model_spec.h"

namespace baton {

// A family's defaults, the names that its old layout has for them, and what else it allows.
struct RopeOptions {
  double theta = 10000;
  std::string_view theta_key = "rope_theta";
  double fraction = 0;  // Of a head that is rotated. With 0, the family always rotates all of it.
  std::string_view fraction_key = "partial_rotary_factor";
  bool is_long_rope = false;   // Whether that is its one kind of scaling.
  bool by_layer_type = false;  // Whether it has a window_rope.
};

// Sets spec.rope from either layout: rope_theta beside rope_scaling, or rope_parameters alone.
// Expects spec.head_dim, and max_position_embeddings in spec.max_context, which it stretches.
absl::Status ReadRope(const Config& config, const RopeOptions& options, ModelSpec& spec);

// What DeepSeek's YaRN multiplies whole queries and keys by, and not only their rotated parts.
absl::StatusOr<double> ReadWholeHeadMagnitude(const Config& config);

// Chooses between LongRoPE's two sets of frequencies. transformers switches when a sequence
// outgrows the short context, and recomputes its keys; a shared cache needs one set throughout. So
// the long set serves if `max_model_len` is longer, and otherwise the context ends there.
void FitRopeToContext(std::optional<int> max_model_len, ModelSpec& spec);

// The rows of RopeStoreArgs::cos_sin for `count` positions from `first`.
std::vector<float> RopeTable(const RopeSpec& rope, int first, int count);

}  // namespace baton
