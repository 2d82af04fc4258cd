// GPT-2: learned positions, layer norms, biases everywhere, and matrices stored transposed.
#include <cmath>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/model/families/families.h"

namespace baton {
namespace {

TensorNames Gpt2Names() {
  return {.base_prefix = "transformer.",
          .token_embedding = "wte",
          .position_embedding = "wpe",
          .final_norm = "ln_f",
          .output = "lm_head",
          .layers = "h",
          .attention_norm = "ln_1",
          .qkv = {"attn.c_attn"},
          .attention_output = "attn.c_proj",
          .feed_forward_norm = "ln_2",
          .up = {"mlp.c_fc"},
          .down = "mlp.c_proj",
          .transposed = true};
}

// transformers also takes GPT-2's sizes under the names that other families use, and prefers those.
absl::StatusOr<int> ReadSize(const Config& config, std::string_view key, std::string_view alias,
                             int fallback, int max = kMaxConfigSize) {
  return config.GetSize(config.Has(alias) ? alias : key, fallback, max);
}

// reorder_and_upcast_attn needs nothing here: it asks for scores in float, which they always are.
absl::Status ReadLayers(const Config& config, ModelSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(const int num_layers,
                        ReadSize(config, "n_layer", "num_hidden_layers", 12, kMaxLayers));
  ABSL_ASSIGN_OR_RETURN(const bool by_head_dim, config.Get<bool>("scale_attn_weights", true));
  ABSL_ASSIGN_OR_RETURN(const bool by_depth,
                        config.Get<bool>("scale_attn_by_inverse_layer_idx", false));
  for (int i = 0; i < num_layers; ++i) {
    const double divisor = (by_head_dim ? std::sqrt(spec.head_dim) : 1) * (by_depth ? i + 1 : 1);
    spec.layers.push_back({.attention_scale = static_cast<float>(1 / divisor)});
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelSpec> Gpt2Spec(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(const bool has_encoder, config.Get<bool>("add_cross_attention", false));
  if (has_encoder) return config.Unsupported("add_cross_attention", "there is no encoder");

  ModelSpec spec = {.norm = NormKind::kLayer,
                    .qkv_bias = true,
                    .attention_output_bias = true,
                    .feed_forward_bias = true,
                    .names = Gpt2Names()};
  ABSL_ASSIGN_OR_RETURN(spec.vocab_size, config.GetSize("vocab_size", 50257));
  ABSL_ASSIGN_OR_RETURN(spec.hidden_size, ReadSize(config, "n_embd", "hidden_size", 768));
  ABSL_ASSIGN_OR_RETURN(spec.intermediate_size, config.GetSize("n_inner", 4 * spec.hidden_size));
  ABSL_ASSIGN_OR_RETURN(spec.num_heads, ReadSize(config, "n_head", "num_attention_heads", 12));
  if (spec.hidden_size % spec.num_heads != 0) {
    return config.Invalid("n_head", absl::StrCat("(", spec.num_heads, ") must divide n_embd (",
                                                 spec.hidden_size, ")"));
  }
  spec.num_kv_heads = spec.num_heads;
  spec.head_dim = spec.hidden_size / spec.num_heads;
  ABSL_ASSIGN_OR_RETURN(spec.max_context,
                        ReadSize(config, "n_positions", "max_position_embeddings", 1024));
  ABSL_ASSIGN_OR_RETURN(spec.norm_epsilon, config.GetPositive("layer_norm_epsilon", 1e-5));
  ABSL_ASSIGN_OR_RETURN(spec.activation, ReadActivation(config, "activation_function", "gelu_new"));
  ABSL_ASSIGN_OR_RETURN(spec.tied_embeddings, config.Get<bool>("tie_word_embeddings", true));
  ABSL_RETURN_IF_ERROR(ReadLayers(config, spec));
  return spec;
}

}  // namespace baton
