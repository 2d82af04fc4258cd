#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/model/families/families.h"

namespace baton {
namespace {

TensorNames LlamaNames() {
  return {.base_prefix = "model.",
          .token_embedding = "embed_tokens",
          .final_norm = "norm",
          .output = "lm_head",
          .layers = "layers",
          .attention_norm = "input_layernorm",
          .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
          .attention_output = "self_attn.o_proj",
          .feed_forward_norm = "post_attention_layernorm",
          .up = {"mlp.gate_proj", "mlp.up_proj"},
          .down = "mlp.down_proj"};
}

absl::Status ReadCommonSizes(const Config& config, const LlamaDefaults& defaults, ModelSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(spec.vocab_size, config.GetSize("vocab_size", defaults.vocab_size));
  ABSL_ASSIGN_OR_RETURN(spec.hidden_size, config.GetSize("hidden_size", defaults.hidden_size));
  ABSL_ASSIGN_OR_RETURN(spec.num_heads,
                        config.GetSize("num_attention_heads", defaults.num_attention_heads));
  ABSL_ASSIGN_OR_RETURN(spec.max_context, config.GetSize("max_position_embeddings",
                                                         defaults.max_position_embeddings));
  ABSL_ASSIGN_OR_RETURN(spec.tied_embeddings,
                        config.Get<bool>("tie_word_embeddings", defaults.tie_word_embeddings));
  return absl::OkStatus();
}

absl::Status ReadLayers(const Config& config, const LlamaDefaults& defaults, ModelSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(
      const int num_layers,
      config.GetSize("num_hidden_layers", defaults.num_hidden_layers, kMaxLayers));
  spec.layers.assign(num_layers,
                     {.attention_scale = static_cast<float>(1 / std::sqrt(spec.head_dim))});
  return absl::OkStatus();
}

absl::Status ReadHeads(const Config& config, const LlamaDefaults& defaults, ModelSpec& spec) {
  const bool ungrouped = defaults.num_key_value_heads == 0 || config.IsNull("num_key_value_heads");
  const int kv_heads = ungrouped ? spec.num_heads : defaults.num_key_value_heads;
  ABSL_ASSIGN_OR_RETURN(spec.num_kv_heads, config.GetSize("num_key_value_heads", kv_heads));
  if (spec.num_heads % spec.num_kv_heads != 0) {
    return config.Invalid("num_key_value_heads",
                          absl::StrCat("(", spec.num_kv_heads,
                                       ") must divide num_attention_heads (", spec.num_heads, ")"));
  }
  const int head_dim =
      defaults.head_dim != 0 ? defaults.head_dim : spec.hidden_size / spec.num_heads;
  ABSL_ASSIGN_OR_RETURN(spec.head_dim, config.GetSize(defaults.head_dim_key, head_dim,
                                                      kMaxConfigSize / spec.num_heads));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Activation> ReadActivation(const Config& config, std::string_view key,
                                          std::string_view fallback) {
  static constexpr std::pair<std::string_view, Activation> kActivations[] = {
      {"silu", Activation::kSilu},          {"swish", Activation::kSilu},
      {"gelu", Activation::kGeluErf},       {"gelu_new", Activation::kGeluTanh},
      {"gelu_fast", Activation::kGeluTanh}, {"gelu_pytorch_tanh", Activation::kGeluTanh},
      {"relu", Activation::kRelu}};
  ABSL_ASSIGN_OR_RETURN(const auto wanted, config.Get<std::string>(key, std::string(fallback)));
  std::string known;
  for (const auto& [name, activation] : kActivations) {
    if (name == wanted) return activation;
    absl::StrAppend(&known, known.empty() ? "" : ", ", name);
  }
  return config.Unsupported(key, absl::StrCat("the activations are ", known));
}

absl::StatusOr<ModelSpec> LlamaLikeSpec(const Config& config, const LlamaDefaults& defaults) {
  ModelSpec spec = {.norm = NormKind::kRms, .names = LlamaNames()};
  ABSL_RETURN_IF_ERROR(ReadCommonSizes(config, defaults, spec));
  ABSL_ASSIGN_OR_RETURN(spec.intermediate_size,
                        config.GetSize("intermediate_size", defaults.intermediate_size));
  ABSL_RETURN_IF_ERROR(ReadHeads(config, defaults, spec));
  ABSL_RETURN_IF_ERROR(ReadRope(config, defaults.rope, spec));
  ABSL_ASSIGN_OR_RETURN(spec.norm_epsilon,
                        config.GetPositive("rms_norm_eps", defaults.rms_norm_eps));
  ABSL_ASSIGN_OR_RETURN(spec.activation,
                        ReadActivation(config, defaults.activation_key, defaults.activation));
  ABSL_RETURN_IF_ERROR(ReadLayers(config, defaults, spec));
  return spec;
}

absl::Status ReadUngroupedSizes(const Config& config, const LlamaDefaults& defaults,
                                ModelSpec& spec) {
  ABSL_RETURN_IF_ERROR(ReadCommonSizes(config, defaults, spec));
  if (spec.hidden_size % spec.num_heads != 0) {
    return config.Invalid(
        "num_attention_heads",
        absl::StrCat("(", spec.num_heads, ") must divide hidden_size (", spec.hidden_size, ")"));
  }
  spec.num_kv_heads = spec.num_heads;
  spec.head_dim = spec.hidden_size / spec.num_heads;
  return ReadLayers(config, defaults, spec);
}

absl::Status ReadAttentionBias(const Config& config, ModelSpec& spec, bool fallback) {
  ABSL_ASSIGN_OR_RETURN(spec.qkv_bias, config.Get<bool>("attention_bias", fallback));
  spec.attention_output_bias = spec.qkv_bias;
  return absl::OkStatus();
}

void AddQueryAndKeyNorms(ModelSpec& spec) {
  spec.names.query_norm = "self_attn.q_norm";
  spec.names.key_norm = "self_attn.k_norm";
}

absl::StatusOr<int> ReadWindowSize(const Config& config, int fallback) {
  if (config.Has("sliding_window")) return config.GetSize("sliding_window");
  return config.IsNull("sliding_window") ? 0 : fallback;
}

// Most published configs give a window size and then switch it off.
absl::StatusOr<int> ReadSwitchedWindow(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(const bool use_window, config.Get<bool>("use_sliding_window", false));
  return use_window ? ReadWindowSize(config) : 0;
}

absl::Status AssignWindows(const Config& config, int window, LayerFilter slides, ModelSpec& spec) {
  if (!config.Has("layer_types")) {
    for (int i = 0; i < spec.num_layers(); ++i) {
      if (slides(i)) spec.layers[i].sliding_window = window;
    }
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const auto types, config.GetList<std::string>("layer_types"));
  if (types.size() != spec.layers.size()) {
    return config.Invalid("layer_types", absl::StrCat("has ", types.size(), " entries for ",
                                                      spec.num_layers(), " layers"));
  }
  for (int i = 0; i < spec.num_layers(); ++i) {
    if (types[i] == "full_attention") continue;
    if (types[i] != "sliding_attention") {
      return config.Invalid("layer_types", absl::StrCat("has the unknown type ", types[i]));
    }
    if (window == 0) {
      return config.Invalid("layer_types", "has sliding_attention, but no window is in use");
    }
    spec.layers[i].sliding_window = window;
  }
  return absl::OkStatus();
}

absl::Status ReadMixture(const Config& config, const MixtureDefaults& defaults, ModelSpec& spec) {
  RoutingRule& rule = spec.mixture.rule;
  // transformers takes each of these for the family's own name.
  std::string_view count_key = defaults.count_key;
  for (const std::string_view alias : {"num_experts", "num_local_experts"}) {
    if (!config.Has(count_key) && config.Has(alias)) count_key = alias;
  }
  ABSL_ASSIGN_OR_RETURN(rule.num_experts,
                        config.GetSize(count_key, defaults.num_experts, kMaxExperts));
  const auto top_k = defaults.top_k > 0 ? std::optional(defaults.top_k) : std::nullopt;
  ABSL_ASSIGN_OR_RETURN(rule.top_k,
                        config.GetSize("num_experts_per_tok", top_k,
                                       std::min(rule.num_experts, kMaxExpertsPerToken)));
  // The experts' rows are counted together.
  const int max_rows = kMaxConfigSize / rule.num_experts;
  if (spec.hidden_size > max_rows) return config.Invalid("hidden_size", "is too large for experts");
  ABSL_ASSIGN_OR_RETURN(spec.mixture.expert_width,
                        config.GetSize(defaults.width_key, defaults.width, max_rows));
  return absl::OkStatus();
}

void PlaceExperts(LayerFilter has_experts, ModelSpec& spec) {
  for (int i = 0; i < spec.num_layers(); ++i) spec.layers[i].has_experts = has_experts(i);
  if (std::ranges::all_of(spec.layers, &LayerSpec::has_experts)) spec.intermediate_size = 0;
  if (std::ranges::none_of(spec.layers, &LayerSpec::has_experts)) spec.mixture = {};
}

}  // namespace baton
