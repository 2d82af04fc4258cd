// Runs a text through the plain model one layer at a time, and sums up what each projection reads:
// for inputs X, a row for each token, the Gram matrix X^T X. The squared error of the outputs of
// any change E to a weight is then the trace of E (X^T X) E^T, however many tokens there were.
//
// For the thread that drives the device.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/model/layer_decoder.h"
#include "worker/quantize/calibration_text.h"
#include "worker/quantize/outline.h"
#include "worker/quantize/workbench.h"

namespace baton {

class Calibration {
 public:
  // What the back end must be prepared for.
  static DecoderLimits Limits(const CalibrationText& text, bool is_host);

  // `spec` and `device` must outlive it. `check` is asked often whether the work should go on.
  Calibration(const ModelSpec& spec, Device& device, std::function<absl::Status()> check)
      : spec_(spec), check_(std::move(check)), bench_(device) {}
  ~Calibration() { bench_.backend().Synchronize(); }

  absl::Status Embed(const Checkpoint& checkpoint, const CalibrationText& text);
  // For each layer in order.
  absl::Status RunLayer(const Checkpoint& checkpoint, int layer);

  // Of a group of the layer that ran last. It lasts until the next runs, or as long as `bench`.
  absl::StatusOr<View> GramOf(const InputGroup& group, const LayerOutline& outline,
                              Workbench& bench);
  // The part of the tokens that a site of that layer saw.
  double ShareOf(const Site& site) const;

 private:
  // The tokens that were routed to an expert, and their weights.
  struct Routed {
    std::vector<int32_t> tokens;
    std::vector<float> weights;
  };

  absl::Status MakeBatch(int length);
  // The batch that starts at token `first`, and its hidden states.
  std::pair<Batch, Matrix> BatchAt(int first) const;
  absl::Status Observe(const ProjectionInput& input, int first_token);
  void KeepRoutes(const ProjectionInput& input, int first_token);
  // `weights` multiply the rows, if there are any.
  absl::Status AddToGram(const View& gram, const Matrix& inputs, std::span<const float> weights);
  absl::StatusOr<View> ExpertGram(const Site& up, Workbench& bench);

  const ModelSpec& spec_;
  const std::function<absl::Status()> check_;
  Workbench bench_;
  DecoderLimits limits_;
  std::unique_ptr<LayerDecoder> decoder_;
  Batch full_batch_;
  KvCache cache_;
  View hidden_;  // A row for each token of the text.

  // Of the present layer.
  std::optional<Workbench> layer_bench_;
  std::map<Projection, View> grams_;
  View expert_inputs_;  // As hidden_.
  std::vector<Routed> routed_;
};

// The diagonal of a square matrix, as one column.
inline View DiagonalOf(const View& square) {
  return {square.data, square.dtype, square.rows, 1, square.Index(1, 1)};
}

// Fails unless it is finite.
absl::StatusOr<std::vector<float>> ReadGramDiagonal(const View& gram, const InputGroup& group,
                                                    Device& device);

}  // namespace baton
