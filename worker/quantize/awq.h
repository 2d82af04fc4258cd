// Activation-aware quantization (Lin and others, 2023). The columns of a matrix that meet large
// inputs are scaled up before they are rounded, and whatever makes those inputs is scaled down.
#pragma once

#include "absl/status/status.h"
#include "kernels/formats/group_rounding.h"
#include "worker/quantize/calibration.h"
#include "worker/quantize/model_writer.h"
#include "worker/quantize/outline.h"

namespace baton {

// Writes the matrices of the layer that `calibration` ran last, and the norms, biases and routers
// that change with them. `gain_offset` is as in ModelSpec.
absl::Status QuantizeWithAwq(const LayerOutline& outline, const Rounding& rounding,
                             float gain_offset, Calibration& calibration, Device& device,
                             ModelWriter& writer);

}  // namespace baton
