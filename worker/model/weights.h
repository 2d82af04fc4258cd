// A model's weights in device memory, and how they get there from a checkpoint.
//
// Called by the thread that drives the back end, which must outlive the weights.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/tensor.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/model/layer_weights.h"
#include "worker/model/model_spec.h"
#include "worker/model/shard.h"

namespace baton {

struct ModelWeights {
  Weight token_embedding;
  Weight position_embedding;
  std::vector<LayerWeights> layers;
  NormWeights final_norm;
  Weight output;

  WeightStorage storage;
  WeightStorage host_storage;  // Of the layers' host_experts.
};

// Finds every tensor and checks its shape, and only then allocates. Reads only the shard's part of
// each matrix. `host` takes the shard's host_experts, and may be null if it has none.
absl::StatusOr<ModelWeights> LoadWeights(const WeightOrigin& origin, Backend& backend,
                                         Backend* host);

// The same for the token and position embeddings alone, and for one layer alone.
absl::StatusOr<ModelWeights> LoadEmbeddingWeights(const WeightOrigin& origin, Backend& backend);
absl::StatusOr<ModelWeights> LoadLayerWeights(const WeightOrigin& origin, int layer,
                                              Backend& backend);

// About the device memory that LoadWeights would take, after the same checks. Plain matrices count
// as `plain_dtype`, or without it as they are stored.
absl::StatusOr<size_t> ForecastWeightBytes(const ModelSpec& spec, const Checkpoint& checkpoint,
                                           const Shard& shard, std::optional<DType> plain_dtype);

// The same for one expert of each layer.
absl::StatusOr<size_t> ForecastExpertBytes(const ModelSpec& spec, const Checkpoint& checkpoint,
                                           std::optional<DType> plain_dtype);

}  // namespace baton
