#include <cmath>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/model/families/families.h"
#include "worker/model/rope.h"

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

absl::Status ReadHeads(const Config& config, const LlamaDefaults& defaults, ModelSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(spec.num_heads, config.GetSize("num_attention_heads", 32));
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
  ABSL_ASSIGN_OR_RETURN(spec.head_dim,
                        config.GetSize("head_dim", head_dim, kMaxConfigSize / spec.num_heads));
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
  ABSL_ASSIGN_OR_RETURN(spec.vocab_size, config.GetSize("vocab_size", defaults.vocab_size));
  ABSL_ASSIGN_OR_RETURN(spec.hidden_size, config.GetSize("hidden_size", 4096));
  ABSL_ASSIGN_OR_RETURN(spec.intermediate_size,
                        config.GetSize("intermediate_size", defaults.intermediate_size));
  ABSL_RETURN_IF_ERROR(ReadHeads(config, defaults, spec));
  ABSL_ASSIGN_OR_RETURN(spec.max_context, config.GetSize("max_position_embeddings",
                                                         defaults.max_position_embeddings));
  ABSL_RETURN_IF_ERROR(ReadRope(config, spec));
  ABSL_ASSIGN_OR_RETURN(spec.norm_epsilon, config.GetPositive("rms_norm_eps", 1e-6));
  ABSL_ASSIGN_OR_RETURN(spec.activation, ReadActivation(config, "hidden_act", "silu"));
  ABSL_ASSIGN_OR_RETURN(spec.tied_embeddings, config.Get<bool>("tie_word_embeddings", false));
  ABSL_ASSIGN_OR_RETURN(const int num_layers, config.GetSize("num_hidden_layers", 32, kMaxLayers));
  spec.layers.assign(num_layers,
                     {.attention_scale = static_cast<float>(1 / std::sqrt(spec.head_dim))});
  return spec;
}

absl::StatusOr<int> ReadWindowSize(const Config& config) {
  if (config.IsNull("sliding_window")) return 0;
  return config.GetSize("sliding_window", 4096);
}

absl::Status AssignWindows(const Config& config, int window, int first_layer, ModelSpec& spec) {
  if (!config.Has("layer_types")) {
    for (int i = 0; i < spec.num_layers(); ++i) {
      if (i >= first_layer) spec.layers[i].sliding_window = window;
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

}  // namespace baton
