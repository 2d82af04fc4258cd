// GPT-NeoX, and Pythia with it: layer norms, a part of each head rotated, and as a rule a
// feed-forward that runs beside attention and not after it.
#include "absl/status/status_macros.h"
#include "worker/model/families/families.h"

namespace baton {
namespace {

TensorNames GptNeoXNames() {
  return {.base_prefix = "gpt_neox.",
          .token_embedding = "embed_in",
          .final_norm = "final_layer_norm",
          .output = "embed_out",
          .layers = "layers",
          .attention_norm = "input_layernorm",
          .qkv = {"attention.query_key_value"},
          .attention_output = "attention.dense",
          .feed_forward_norm = "post_attention_layernorm",
          .up = {"mlp.dense_h_to_4h"},
          .down = "mlp.dense_4h_to_h",
          .qkv_by_head = true,
          .other_output = "lm_head"};
}

}  // namespace

absl::StatusOr<ModelSpec> GptNeoXSpec(const Config& config) {
  ModelSpec spec = {.norm = NormKind::kLayer, .feed_forward_bias = true, .names = GptNeoXNames()};
  ABSL_RETURN_IF_ERROR(ReadUngroupedSizes(config,
                                          {.vocab_size = 50432,
                                           .max_position_embeddings = 2048,
                                           .hidden_size = 6144,
                                           .num_hidden_layers = 44,
                                           .num_attention_heads = 64},
                                          spec));
  ABSL_ASSIGN_OR_RETURN(spec.intermediate_size, config.GetSize("intermediate_size", 24576));
  ABSL_RETURN_IF_ERROR(ReadRope(
      config, {.theta_key = "rotary_emb_base", .fraction = 0.25, .fraction_key = "rotary_pct"},
      spec));
  ABSL_ASSIGN_OR_RETURN(spec.norm_epsilon, config.GetPositive("layer_norm_eps", 1e-5));
  ABSL_ASSIGN_OR_RETURN(spec.activation, ReadActivation(config, "hidden_act", "gelu"));
  ABSL_ASSIGN_OR_RETURN(spec.parallel_residual, config.Get<bool>("use_parallel_residual", true));
  ABSL_RETURN_IF_ERROR(ReadAttentionBias(config, spec, /*fallback=*/true));
  return spec;
}

}  // namespace baton
