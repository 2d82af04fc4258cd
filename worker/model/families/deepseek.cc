// DeepSeek-V2 and V3: latent attention, dense first layers, and then routed and shared experts. V3
// scores with a sigmoid, and biases its choice.
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/model/families/families.h"

namespace baton {
namespace {

// transformers gives the inner norms this, whatever rms_norm_eps is.
constexpr float kLatentEpsilon = 1e-6F;

struct DeepSeekDefaults {
  LlamaDefaults llama;
  MixtureDefaults mixture;
  int n_shared_experts = 0;
  int first_k_dense_replace = 0;
  double routed_scaling_factor = 1;
  std::string_view scoring_func;
};

absl::Status ReadLatent(const Config& config, ModelSpec& spec) {
  ABSL_RETURN_IF_ERROR(Require(config, "attention_bias", false, "latent attention has no biases"));
  ABSL_RETURN_IF_ERROR(Require<int32_t>(config, "num_key_value_heads", spec.num_heads,
                                        "latent attention has one for each head"));
  LatentSpec& latent = spec.latent;
  const int max_dim = kMaxConfigSize / spec.num_heads;
  ABSL_ASSIGN_OR_RETURN(latent.latent_dim, config.GetSize("kv_lora_rank", 512, max_dim));
  ABSL_ASSIGN_OR_RETURN(latent.key_dim, config.GetSize("qk_nope_head_dim", 128, max_dim));
  ABSL_ASSIGN_OR_RETURN(latent.value_dim, config.GetSize("v_head_dim", 128, max_dim));
  latent.epsilon = kLatentEpsilon;
  latent.interleaved = true;
  spec.num_kv_heads = 1;
  spec.head_dim = latent.latent_dim + spec.rope.rotary_dim();

  TensorNames& names = spec.names;
  names.qkv = {"self_attn.q_proj", "self_attn.kv_a_proj_with_mqa"};
  names.key_norm = "self_attn.kv_a_layernorm";
  names.latent_up = "self_attn.kv_b_proj";
  if (!config.IsNull("q_lora_rank")) {
    ABSL_ASSIGN_OR_RETURN(latent.query_rank, config.GetSize("q_lora_rank", 1536));
    names.qkv.erase(names.qkv.begin());
    names.query_down = "self_attn.q_a_proj";
    names.query_norm = "self_attn.q_a_layernorm";
    names.query_up = "self_attn.q_b_proj";
  }

  ABSL_ASSIGN_OR_RETURN(const double sharpening, ReadWholeHeadMagnitude(config));
  for (LayerSpec& layer : spec.layers) {
    layer.attention_scale =
        static_cast<float>(sharpening * sharpening / std::sqrt(spec.query_dim()));
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelSpec> DeepSeekSpec(const Config& config, DeepSeekDefaults defaults) {
  defaults.llama.head_dim = 64;
  defaults.llama.head_dim_key = "qk_rope_head_dim";
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, LlamaLikeSpec(config, defaults.llama));
  ABSL_RETURN_IF_ERROR(ReadLatent(config, spec));

  ABSL_RETURN_IF_ERROR(Require(config, "mlp_bias", false, "experts have no biases"));
  ABSL_RETURN_IF_ERROR(Require<int32_t>(config, "moe_layer_freq", 1, "it must be 1"));
  ABSL_RETURN_IF_ERROR(Require(config, "scoring_func", std::string(defaults.scoring_func),
                               absl::StrCat("this architecture has ", defaults.scoring_func)));
  defaults.mixture.count_key = "n_routed_experts";
  ABSL_RETURN_IF_ERROR(ReadMixture(config, defaults.mixture, spec));
  ABSL_ASSIGN_OR_RETURN(
      spec.mixture.rule.scale,
      config.GetPositive("routed_scaling_factor", defaults.routed_scaling_factor));
  ABSL_ASSIGN_OR_RETURN(int num_shared,
                        config.Get<int32_t>("n_shared_experts", defaults.n_shared_experts));
  if (config.IsNull("n_shared_experts")) num_shared = 0;
  if (num_shared < 0 || num_shared > kMaxConfigSize / spec.mixture.expert_width) {
    return config.Invalid("n_shared_experts", absl::StrCat("cannot be ", num_shared));
  }
  spec.mixture.shared_width = num_shared * spec.mixture.expert_width;
  spec.names.mixture.shared_expert = "mlp.shared_experts";
  ABSL_ASSIGN_OR_RETURN(const int first, config.Get<int32_t>("first_k_dense_replace",
                                                             defaults.first_k_dense_replace));
  PlaceExperts([first](int layer) { return layer >= first; }, spec);
  return spec;
}

// `rule` has the defaults.
absl::Status ReadGroups(const Config& config, RoutingRule& rule) {
  if (rule.num_experts == 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(rule.num_groups, config.GetSize("n_group", rule.num_groups));
  const int group_size = rule.num_experts / rule.num_groups;
  if (rule.num_experts % rule.num_groups != 0 || group_size < rule.group_top_k) {
    return config.Invalid("n_group", absl::StrCat("(", rule.num_groups, ") cannot divide the ",
                                                  rule.num_experts, " experts into groups"));
  }
  ABSL_ASSIGN_OR_RETURN(rule.num_kept_groups,
                        config.GetSize("topk_group", rule.num_kept_groups, rule.num_groups));
  if (rule.num_kept_groups * group_size >= rule.top_k) return absl::OkStatus();
  return config.Invalid("topk_group", "leaves fewer experts than num_experts_per_tok");
}

}  // namespace

absl::StatusOr<ModelSpec> DeepSeekV2Spec(const Config& config) {
  constexpr DeepSeekDefaults kDefaults = {
      .llama = {.vocab_size = 102400, .intermediate_size = 11008, .max_position_embeddings = 2048},
      .mixture = {.num_experts = 64, .width = 1407},
      .n_shared_experts = 2,
      .scoring_func = "softmax"};
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, DeepSeekSpec(config, kDefaults));
  ABSL_RETURN_IF_ERROR(Require(config, "norm_topk_prob", false,
                               "transformers and DeepSeek's own code disagree on what it does"));
  ABSL_ASSIGN_OR_RETURN(const auto method, config.Get<std::string>("topk_method", "greedy"));
  if (method == "greedy") return spec;
  if (method != "group_limited_greedy") {
    return config.Unsupported("topk_method", "the methods are greedy and group_limited_greedy");
  }
  ABSL_RETURN_IF_ERROR(ReadGroups(config, spec.mixture.rule));
  return spec;
}

absl::StatusOr<ModelSpec> DeepSeekV3Spec(const Config& config) {
  constexpr DeepSeekDefaults kDefaults = {
      .llama = {.vocab_size = 129280,
                .intermediate_size = 18432,
                .max_position_embeddings = 4096,
                .hidden_size = 7168,
                .num_hidden_layers = 61,
                .num_attention_heads = 128},
      .mixture = {.num_experts = 256, .top_k = 8, .width = 2048},
      .n_shared_experts = 1,
      .first_k_dense_replace = 3,
      .routed_scaling_factor = 2.5,
      .scoring_func = "sigmoid"};
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, DeepSeekSpec(config, kDefaults));
  ABSL_ASSIGN_OR_RETURN(spec.latent.interleaved, config.Get<bool>("rope_interleave", true));
  ABSL_RETURN_IF_ERROR(
      Require<std::string>(config, "topk_method", "noaux_tc", "this architecture has noaux_tc"));
  spec.names.mixture.router_bias = "mlp.gate.e_score_correction_bias";
  RoutingRule& rule = spec.mixture.rule;
  ABSL_ASSIGN_OR_RETURN(rule.normalize, config.Get<bool>("norm_topk_prob", true));
  rule.score = ExpertScore::kSigmoid;
  rule.num_groups = 8;
  rule.num_kept_groups = 4;
  rule.group_top_k = 2;
  ABSL_RETURN_IF_ERROR(ReadGroups(config, rule));
  return spec;
}

}  // namespace baton
