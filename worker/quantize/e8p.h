// Two-bit quantization as in QuIP# (Tseng and others, 2024), without its fine-tuning. Random
// rotations make a matrix's weights look Gaussian. They are then rounded eight columns at a time,
// and the columns that are left make up for the error so far as the Gram matrix says they can.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "worker/quantize/calibration.h"
#include "worker/quantize/model_writer.h"
#include "worker/quantize/outline.h"

namespace baton {

// Writes the matrices of the layer that `calibration` ran last, as QuIP-for-all has them. `damping`
// times a Gram matrix's mean diagonal is added to it, and `seed` decides the rotations.
absl::Status QuantizeToE8p(const LayerOutline& outline, float damping, uint64_t seed,
                           Calibration& calibration, Device& device, ModelWriter& writer);

}  // namespace baton
