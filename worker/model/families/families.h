// A family is a function from config.json to a ModelSpec, with the defaults of its class in
// transformers. To add one, write its file and add a row to the table in model_spec.cc.
// Safe from any thread.
#pragma once

#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "worker/checkpoint/config.h"
#include "worker/model/model_spec.h"
#include "worker/model/rope.h"

namespace baton {

absl::StatusOr<ModelSpec> DeepSeekV2Spec(const Config& config);
absl::StatusOr<ModelSpec> DeepSeekV3Spec(const Config& config);
absl::StatusOr<ModelSpec> Gemma2Spec(const Config& config);
absl::StatusOr<ModelSpec> Gemma3Spec(const Config& config);
absl::StatusOr<ModelSpec> Gemma3TextSpec(const Config& config);
absl::StatusOr<ModelSpec> Gpt2Spec(const Config& config);
absl::StatusOr<ModelSpec> GptNeoXSpec(const Config& config);
absl::StatusOr<ModelSpec> LlamaSpec(const Config& config);
absl::StatusOr<ModelSpec> MistralSpec(const Config& config);
absl::StatusOr<ModelSpec> MixtralSpec(const Config& config);
absl::StatusOr<ModelSpec> OptSpec(const Config& config);
absl::StatusOr<ModelSpec> Phi3Spec(const Config& config);
absl::StatusOr<ModelSpec> Qwen2Spec(const Config& config);
absl::StatusOr<ModelSpec> Qwen2MoeSpec(const Config& config);
absl::StatusOr<ModelSpec> Qwen3Spec(const Config& config);
absl::StatusOr<ModelSpec> Qwen3MoeSpec(const Config& config);

// What follows is shared between families.

inline constexpr int kMaxLayers = 1024;

absl::StatusOr<Activation> ReadActivation(const Config& config, std::string_view key,
                                          std::string_view fallback);

// Refuses a field that is set to anything but `value`.
template <typename T>
absl::Status Require(const Config& config, std::string_view key, const T& value,
                     std::string_view advice) {
  ABSL_ASSIGN_OR_RETURN(const T found, config.Get<T>(key, value));
  return found == value ? absl::OkStatus() : config.Unsupported(key, advice);
}

// The defaults in which the descendants of Llama differ, and the fields that some of them rename.
struct LlamaDefaults {
  int vocab_size = 0;
  int intermediate_size = 0;
  int max_position_embeddings = 0;
  int num_key_value_heads = 0;  // 0 is one for each query head.
  int head_dim = 0;             // 0 divides hidden_size among the heads.
  int hidden_size = 4096;
  int num_hidden_layers = 32;
  int num_attention_heads = 32;
  double rms_norm_eps = 1e-6;
  bool tie_word_embeddings = false;
  std::string_view activation = "silu";
  std::string_view activation_key = "hidden_act";
  std::string_view head_dim_key = "head_dim";
  RopeOptions rope;
};

// RMS norms, RoPE and a gated feed-forward under Llama's tensor names; no biases and no windows.
absl::StatusOr<ModelSpec> LlamaLikeSpec(const Config& config, const LlamaDefaults& defaults);

// For older designs, whose heads divide hidden_size and each have their own keys: all sizes but
// that of the feed-forward, the layers, and whether embeddings are tied.
absl::Status ReadUngroupedSizes(const Config& config, const LlamaDefaults& defaults,
                                ModelSpec& spec);

// The field attention_bias, for all of attention's matrices.
absl::Status ReadAttentionBias(const Config& config, ModelSpec& spec, bool fallback = false);
void AddQueryAndKeyNorms(ModelSpec& spec);

using LayerFilter = absl::FunctionRef<bool(int layer)>;
inline bool EveryLayer(int /*layer*/) { return true; }

// The field sliding_window; 0 if it is null.
absl::StatusOr<int> ReadWindowSize(const Config& config, int fallback = 4096);
// The same if use_sliding_window is set, and otherwise 0.
absl::StatusOr<int> ReadSwitchedWindow(const Config& config);
// Gives `window` to the layers that layer_types marks, or without it to those that `slides` does.
absl::Status AssignWindows(const Config& config, int window, LayerFilter slides, ModelSpec& spec);

struct MixtureDefaults {
  int num_experts = 0;
  int top_k = 0;  // 0 requires the field.
  int width = 0;
  std::string_view count_key = "num_local_experts";
  std::string_view width_key = "moe_intermediate_size";
};

// The number of experts, how many a token takes, and their width.
absl::Status ReadMixture(const Config& config, const MixtureDefaults& defaults, ModelSpec& spec);
// Gives experts to some layers, and then clears the sizes that no layer uses.
void PlaceExperts(LayerFilter has_experts, ModelSpec& spec);

}  // namespace baton
