// Qwen2 (and 2.5), which adds biases to Llama's q, k and v, and Qwen3, which norms q and k instead.
#include <cstdint>

#include "absl/status/status_macros.h"
#include "worker/model/families/families.h"

namespace baton {
namespace {

absl::StatusOr<ModelSpec> QwenSpec(const Config& config, int default_head_dim) {
  const LlamaDefaults defaults = {.vocab_size = 151936,
                                  .intermediate_size = 22016,
                                  .max_position_embeddings = 32768,
                                  .num_key_value_heads = 32,
                                  .head_dim = default_head_dim};
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, LlamaLikeSpec(config, defaults));
  ABSL_ASSIGN_OR_RETURN(const int window, ReadSwitchedWindow(config));
  // Despite its name, this counts the layers that have no window.
  ABSL_ASSIGN_OR_RETURN(const int first_layer, config.Get<int32_t>("max_window_layers", 28));
  ABSL_RETURN_IF_ERROR(AssignWindows(
      config, window, [first_layer](int layer) { return layer >= first_layer; }, spec));
  return spec;
}

}  // namespace

absl::StatusOr<ModelSpec> Qwen2Spec(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, QwenSpec(config, /*default_head_dim=*/0));
  spec.qkv_bias = true;
  return spec;
}

absl::StatusOr<ModelSpec> Qwen3Spec(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, QwenSpec(config, /*default_head_dim=*/128));
  ABSL_RETURN_IF_ERROR(ReadAttentionBias(config, spec));
  AddQueryAndKeyNorms(spec);
  return spec;
}

}  // namespace baton
