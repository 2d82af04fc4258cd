// Gemma 2 and 3: a norm after each half of a layer as well as before it, gains stored less 1,
// scaled embeddings, and windows on most layers. Gemma 2 caps its scores and logits; Gemma 3 norms
// queries and keys instead, and gives the layers with a window their own RoPE.
#include <cmath>
#include <string_view>

#include "absl/status/status_macros.h"
#include "worker/model/families/families.h"

namespace baton {
namespace {

constexpr LlamaDefaults kGemma2Defaults = {.vocab_size = 256000,
                                           .intermediate_size = 9216,
                                           .max_position_embeddings = 8192,
                                           .num_key_value_heads = 4,
                                           .head_dim = 256,
                                           .hidden_size = 2304,
                                           .num_hidden_layers = 26,
                                           .num_attention_heads = 8,
                                           .tie_word_embeddings = true,
                                           .activation = "gelu_pytorch_tanh",
                                           .activation_key = "hidden_activation"};

// 0 is none.
absl::StatusOr<double> ReadSoftcap(const Config& config, std::string_view key, double fallback) {
  if (config.Has(key)) return config.GetPositive(key);
  return config.IsNull(key) ? 0 : fallback;
}

// The last of each `period` layers has no window.
absl::StatusOr<ModelSpec> GemmaSpec(const Config& config, const LlamaDefaults& defaults,
                                    int period) {
  ABSL_RETURN_IF_ERROR(
      Require(config, "use_bidirectional_attention", false, "attention must be causal"));
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, LlamaLikeSpec(config, defaults));
  ABSL_RETURN_IF_ERROR(ReadAttentionBias(config, spec));
  ABSL_ASSIGN_OR_RETURN(const double scalar, config.GetPositive("query_pre_attn_scalar", 256));
  for (LayerSpec& layer : spec.layers) {
    layer.attention_scale = static_cast<float>(1 / std::sqrt(scalar));
  }
  ABSL_ASSIGN_OR_RETURN(const int window, ReadWindowSize(config));
  ABSL_RETURN_IF_ERROR(AssignWindows(
      config, window, [period](int layer) { return (layer + 1) % period != 0; }, spec));
  spec.gain_offset = config.Has(kFromGgufKey) ? 0 : 1;
  spec.embedding_scale = static_cast<float>(std::sqrt(spec.hidden_size));
  spec.names.attention_output_norm = "post_attention_layernorm";
  spec.names.feed_forward_norm = "pre_feedforward_layernorm";
  spec.names.feed_forward_output_norm = "post_feedforward_layernorm";
  return spec;
}

}  // namespace

absl::StatusOr<ModelSpec> Gemma2Spec(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, GemmaSpec(config, kGemma2Defaults, /*period=*/2));
  ABSL_ASSIGN_OR_RETURN(spec.attention_softcap, ReadSoftcap(config, "attn_logit_softcapping", 50));
  ABSL_ASSIGN_OR_RETURN(spec.logit_softcap, ReadSoftcap(config, "final_logit_softcapping", 30));
  return spec;
}

absl::StatusOr<ModelSpec> Gemma3TextSpec(const Config& config) {
  if (config.Has("attn_logit_softcapping")) {
    return config.Unsupported("attn_logit_softcapping", "Gemma 3 does not cap its scores");
  }
  LlamaDefaults defaults = kGemma2Defaults;
  defaults.vocab_size = 262208;
  defaults.max_position_embeddings = 131072;
  defaults.rope = {.theta = 1e6, .by_layer_type = true};
  ABSL_ASSIGN_OR_RETURN(const int period, config.GetSize("sliding_window_pattern", 6));
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, GemmaSpec(config, defaults, period));
  ABSL_ASSIGN_OR_RETURN(spec.logit_softcap, ReadSoftcap(config, "final_logit_softcapping", 0));
  AddQueryAndKeyNorms(spec);
  return spec;
}

// The vision tower is left in the files.
absl::StatusOr<ModelSpec> Gemma3Spec(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(const Config text, config.GetSection("text_config"));
  if (text.Has("final_logit_softcapping")) {
    return text.Unsupported("final_logit_softcapping", "this architecture does not cap its logits");
  }
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, Gemma3TextSpec(text));
  ABSL_ASSIGN_OR_RETURN(spec.tied_embeddings, config.Get<bool>("tie_word_embeddings", true));
  spec.names.other_prefixes = {"language_model.model.", "model.language_model.", "language_model."};
  spec.names.other_output = "language_model.lm_head";
  return spec;
}

}  // namespace baton
