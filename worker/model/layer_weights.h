// One layer's weights, and where a checkpoint has them.
#pragma once

#include "absl/status/status.h"
#include "kernels/mixture_ops.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/model/model_spec.h"
#include "worker/model/shard.h"
#include "worker/model/weight_plan.h"

namespace baton {

// The fields are named as in TensorNames. What the model or the shard lacks is null.
struct MixerWeights {
  NormWeights norm;
  LinearWeights qkv;
  NormWeights query_norm;
  NormWeights key_norm;
  LinearWeights query_down;
  LinearWeights query_up;
  Weight key_up;  // As in LatentAttentionArgs.
  Weight value_up;
  LinearWeights output;
  NormWeights output_norm;
};

struct FeedForwardWeights {
  NormWeights norm;
  // In a layer with experts, these two are the shared one.
  LinearWeights up;
  LinearWeights down;
  Weight router;  // As in RouteArgs.
  const float* router_bias = nullptr;
  ExpertWeights experts;
  ExpertWeights host_experts;  // Of the CPU's back end.
  NormWeights output_norm;
};

struct LayerWeights {
  MixerWeights mixer;
  FeedForwardWeights feed_forward;
};

// What plans are made from.
struct WeightOrigin {
  const ModelSpec& spec;  // The whole model's.
  const Checkpoint& checkpoint;
  TensorNames names;  // As NamesIn gives them.
  Shard shard;
  // Whether a dense feed-forward's first matrix is loaded as one that is not gated.
  bool bare_up = false;
};

// Adds all of a layer but its host_experts.
absl::Status PlanLayer(const WeightOrigin& origin, int layer, WeightPlan& plan,
                       LayerWeights& weights);

// Adds a run of a layer's experts, which may be empty.
absl::Status PlanExperts(const WeightOrigin& origin, int layer, Range run, WeightPlan& plan,
                         ExpertWeights& weights);

// Adds the norm of this full name.
absl::Status PlanNorm(const ModelSpec& spec, const std::string& name, int size, WeightPlan& plan,
                      NormWeights& weights);

}  // namespace baton
