// A family is a function from config.json to a ModelSpec, with the defaults of its class in
// transformers. To add one, write its file and add a row to the table in model_spec.cc.
// Safe from any thread.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "worker/checkpoint/config.h"
#include "worker/model/model_spec.h"

namespace baton {

absl::StatusOr<ModelSpec> Gpt2Spec(const Config& config);
absl::StatusOr<ModelSpec> LlamaSpec(const Config& config);
absl::StatusOr<ModelSpec> MistralSpec(const Config& config);
absl::StatusOr<ModelSpec> Qwen2Spec(const Config& config);
absl::StatusOr<ModelSpec> Qwen3Spec(const Config& config);

// What follows is shared between families.

inline constexpr int kMaxLayers = 1024;

absl::StatusOr<Activation> ReadActivation(const Config& config, std::string_view key,
                                          std::string_view fallback);

// The defaults in which the descendants of Llama differ.
struct LlamaDefaults {
  int vocab_size = 0;
  int intermediate_size = 0;
  int max_position_embeddings = 0;
  int num_key_value_heads = 0;  // 0 is one for each query head.
  int head_dim = 0;             // 0 divides hidden_size among the heads.
};

// RMS norms, RoPE and a gated feed-forward under Llama's tensor names; no biases and no windows.
absl::StatusOr<ModelSpec> LlamaLikeSpec(const Config& config, const LlamaDefaults& defaults);

// The field sliding_window; 0 if it is null.
absl::StatusOr<int> ReadWindowSize(const Config& config);

// Gives `window` to the layers that layer_types marks, or without it to those from `first_layer`
// on.
absl::Status AssignWindows(const Config& config, int window, int first_layer, ModelSpec& spec);

}  // namespace baton
