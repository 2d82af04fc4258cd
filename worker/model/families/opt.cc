// OPT: GPT-2's design, with positions that start at the third row of their table.
#include <cstdint>

#include "absl/status/status_macros.h"
#include "worker/model/families/families.h"

namespace baton {
namespace {

TensorNames OptNames() {
  return {.base_prefix = "model.",
          .token_embedding = "decoder.embed_tokens",
          .position_embedding = "decoder.embed_positions",
          .final_norm = "decoder.final_layer_norm",
          .output = "lm_head",
          .layers = "decoder.layers",
          .attention_norm = "self_attn_layer_norm",
          .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
          .attention_output = "self_attn.out_proj",
          .feed_forward_norm = "final_layer_norm",
          .up = {"fc1"},
          .down = "fc2"};
}

}  // namespace

absl::StatusOr<ModelSpec> OptSpec(const Config& config) {
  ModelSpec spec = {
      .norm = NormKind::kLayer, .norm_epsilon = 1e-5F, .position_offset = 2, .names = OptNames()};
  ABSL_RETURN_IF_ERROR(ReadUngroupedSizes(config,
                                          {.vocab_size = 50272,
                                           .max_position_embeddings = 2048,
                                           .hidden_size = 768,
                                           .num_hidden_layers = 12,
                                           .num_attention_heads = 12,
                                           .tie_word_embeddings = true},
                                          spec));
  // OPT-350M alone has the first two.
  ABSL_RETURN_IF_ERROR(Require(config, "do_layer_norm_before", true, "norms must come first"));
  ABSL_RETURN_IF_ERROR(Require<int32_t>(config, "word_embed_proj_dim", spec.hidden_size,
                                        "embeddings must be hidden_size wide"));
  ABSL_RETURN_IF_ERROR(Require(config, "_remove_final_layer_norm", false, "that norm is needed"));
  ABSL_RETURN_IF_ERROR(
      Require(config, "layer_norm_elementwise_affine", true, "norms must have gains"));
  ABSL_ASSIGN_OR_RETURN(spec.intermediate_size, config.GetSize("ffn_dim", 3072));
  ABSL_ASSIGN_OR_RETURN(spec.activation, ReadActivation(config, "activation_function", "relu"));
  ABSL_ASSIGN_OR_RETURN(spec.qkv_bias, config.Get<bool>("enable_bias", true));
  spec.attention_output_bias = spec.feed_forward_bias = spec.qkv_bias;
  return spec;
}

}  // namespace baton
