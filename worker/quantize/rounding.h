// Rounds matrices to the formats that have a code for each weight, and writes them: integers in
// AWQ's GEMM layout, and floats as compressed-tensors has them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/formats/group_rounding.h"
#include "worker/quantize/model_writer.h"
#include "worker/quantize/outline.h"
#include "worker/quantize/workbench.h"

namespace baton {

// What AWQ has found out about a site.
struct Adjustments {
  // Of the site's input. With it, groups are clipped where that lowers the error of the outputs.
  View gram;
  const float* col_scales = nullptr;  // Optional; on the device.
  // By module, for those that have any.
  absl::flat_hash_map<std::string, std::vector<float>> row_scales;
};

// Completes `rounding` for matrices of one width: a group size of 0 becomes the whole row, and
// NVFP4 gets one global scale for them all.
absl::StatusOr<Rounding> FitRounding(Rounding rounding, std::span<const View> matrices,
                                     const float* col_scales, Device& device);

absl::Status RoundSite(const Site& site, const Rounding& rounding, const Adjustments& adjustments,
                       Device& device, ModelWriter& writer);

}  // namespace baton
