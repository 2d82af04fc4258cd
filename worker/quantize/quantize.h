// Turns a plain model into a quantized one, a layer at a time. Drives the device from the calling
// thread.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/formats/group_rounding.h"
#include "worker/engine/engine_options.h"
#include "worker/quantize/calibration_text.h"
#include "worker/quantize/methods.h"

namespace baton {

// Of the matrices that were quantized. An error is the root of the mean, over their weights, of
// each matrix's squared error relative to its own squares.
struct LayerReport {
  int64_t num_weights = 0;
  int64_t source_bytes = 0;
  int64_t bytes = 0;
  double weight_error = 0;
  std::optional<double> output_error;  // On the calibration text, if the method has one.
};

struct QuantizeReport {
  std::vector<LayerReport> layers;
  int group_size = 0;  // 0 if there are no groups.
  // Of all the tensors.
  int64_t source_bytes = 0;
  int64_t bytes = 0;
};

struct QuantizeOptions {
  std::filesystem::path out;
  bool overwrite = false;
  int64_t max_shard_bytes = 0;
  Method method;
  // For integers. Unset is the method's, or the largest smaller one that divides every width.
  std::optional<int> group_size;
  ScaleRule scale_rule = ScaleRule::kMse;
  float damping = 0.01F;  // See e8p.h.
  CalibrationText text;   // For the methods that need one.
  // Hears often how many layers are done. An error ends the work, and leaves nothing behind.
  std::function<absl::Status(int num_done, int num_layers)> on_progress;
};

// Of `engine`, only the model's folder and the device's options are read.
absl::StatusOr<QuantizeReport> Quantize(const EngineOptions& engine,
                                        const QuantizeOptions& options);

}  // namespace baton
