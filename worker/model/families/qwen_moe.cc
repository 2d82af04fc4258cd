// The mixtures of Qwen2 (first released as Qwen1.5-MoE), with a shared expert behind a gate of its
// own, and of Qwen3, without one.
#include <algorithm>
#include <cstdint>

#include "absl/status/status_macros.h"
#include "worker/model/families/families.h"

namespace baton {
namespace {

absl::Status ReadQwenMixture(const Config& config, MixtureDefaults defaults, ModelSpec& spec) {
  ABSL_RETURN_IF_ERROR(ReadMixture(config, defaults, spec));
  ABSL_ASSIGN_OR_RETURN(spec.mixture.rule.normalize, config.Get<bool>("norm_topk_prob", false));
  ABSL_ASSIGN_OR_RETURN(const int step, config.GetSize("decoder_sparse_step", 1));
  ABSL_ASSIGN_OR_RETURN(const auto dense, config.GetList<int32_t>("mlp_only_layers"));
  PlaceExperts(
      [&](int layer) { return (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0; },
      spec);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelSpec> Qwen2MoeSpec(const Config& config) {
  constexpr LlamaDefaults kDefaults = {.vocab_size = 151936,
                                       .intermediate_size = 5632,
                                       .max_position_embeddings = 32768,
                                       .num_key_value_heads = 16,
                                       .hidden_size = 2048,
                                       .num_hidden_layers = 24,
                                       .num_attention_heads = 16};
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, LlamaLikeSpec(config, kDefaults));
  ABSL_ASSIGN_OR_RETURN(spec.qkv_bias, config.Get<bool>("qkv_bias", true));
  ABSL_ASSIGN_OR_RETURN(const int window, ReadSwitchedWindow(config));
  ABSL_ASSIGN_OR_RETURN(const int end, config.Get<int32_t>("max_window_layers", 28));
  ABSL_RETURN_IF_ERROR(AssignWindows(
      config, window, [end](int layer) { return layer % 2 == 0 && layer < end; }, spec));

  ABSL_ASSIGN_OR_RETURN(spec.mixture.shared_width,
                        config.GetSize("shared_expert_intermediate_size", 5632));
  spec.names.mixture.shared_expert = "mlp.shared_expert";
  spec.names.mixture.shared_gate = "mlp.shared_expert_gate";
  ABSL_RETURN_IF_ERROR(
      ReadQwenMixture(config, {.num_experts = 60, .top_k = 4, .width = 1408}, spec));
  return spec;
}

absl::StatusOr<ModelSpec> Qwen3MoeSpec(const Config& config) {
  constexpr LlamaDefaults kDefaults = {.vocab_size = 151936,
                                       .intermediate_size = 6144,
                                       .max_position_embeddings = 32768,
                                       .num_key_value_heads = 4,
                                       .hidden_size = 2048,
                                       .num_hidden_layers = 24};
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, LlamaLikeSpec(config, kDefaults));
  ABSL_RETURN_IF_ERROR(ReadAttentionBias(config, spec));
  AddQueryAndKeyNorms(spec);
  ABSL_ASSIGN_OR_RETURN(const int window, ReadSwitchedWindow(config));
  ABSL_RETURN_IF_ERROR(AssignWindows(config, window, EveryLayer, spec));
  ABSL_RETURN_IF_ERROR(
      ReadQwenMixture(config, {.num_experts = 128, .top_k = 8, .width = 768}, spec));
  return spec;
}

}  // namespace baton
