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
#include "worker/model/model_spec.h"
#include "worker/model/shard.h"

namespace baton {

// In these, what the model or the shard lacks is null.
struct LinearWeights {
  Weight weight;
  const float* bias = nullptr;
};

struct NormWeights {
  const float* gain = nullptr;
  const float* bias = nullptr;
};

struct LayerWeights {
  NormWeights attention_norm;
  LinearWeights qkv;
  NormWeights query_norm;
  NormWeights key_norm;
  LinearWeights attention_output;
  NormWeights feed_forward_norm;
  LinearWeights up;
  LinearWeights down;
};

struct ModelWeights {
  Weight token_embedding;
  Weight position_embedding;
  std::vector<LayerWeights> layers;
  NormWeights final_norm;
  Weight output;

  std::vector<Buffer> storage;  // Of everything above.
  size_t size_bytes = 0;
};

// Finds every tensor and checks its shape, and only then allocates. Reads only the shard's part of
// each matrix. `spec` is the whole model's. With `bare_up`, the feed-forward's first matrix is
// loaded as one that is not gated.
absl::StatusOr<ModelWeights> LoadWeights(const ModelSpec& spec, const Checkpoint& checkpoint,
                                         Backend& backend, const Shard& shard,
                                         bool bare_up = false);

// About the memory that LoadWeights would take, after the same checks. Plain matrices count as
// `plain_dtype`, or without it as they are stored.
absl::StatusOr<size_t> ForecastWeightBytes(const ModelSpec& spec, const Checkpoint& checkpoint,
                                           const Shard& shard, std::optional<DType> plain_dtype);

}  // namespace baton
