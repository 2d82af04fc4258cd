#include "worker/checkpoint/gguf/architectures.h"

#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

constexpr bool kBias = true;
constexpr bool kInterleaved = true;

constexpr GgufModule kLlamaModules[] = {
    {"token_embd", "model.embed_tokens"},
    {"output_norm", "model.norm"},
    {"output", "lm_head"},
};

constexpr GgufModule kLlamaLayer[] = {
    {"attn_norm", "input_layernorm"},
    {"attn_q", "self_attn.q_proj", kBias, kInterleaved},
    {"attn_k", "self_attn.k_proj", kBias, kInterleaved},
    {"attn_v", "self_attn.v_proj", kBias},
    {"attn_output", "self_attn.o_proj", kBias},
    {"ffn_norm", "post_attention_layernorm"},
    {"ffn_gate", "mlp.gate_proj", kBias},
    {"ffn_up", "mlp.up_proj", kBias},
    {"ffn_down", "mlp.down_proj", kBias},
};

constexpr GgufModule kQwen2Attention[] = {
    {"attn_norm", "input_layernorm"},      {"attn_q", "self_attn.q_proj", kBias},
    {"attn_k", "self_attn.k_proj", kBias}, {"attn_v", "self_attn.v_proj", kBias},
    {"attn_output", "self_attn.o_proj"},
};

constexpr GgufModule kQwen3Attention[] = {
    {"attn_norm", "input_layernorm"},           {"attn_q", "self_attn.q_proj", kBias},
    {"attn_k", "self_attn.k_proj", kBias},      {"attn_v", "self_attn.v_proj", kBias},
    {"attn_q_norm", "self_attn.q_norm"},        {"attn_k_norm", "self_attn.k_norm"},
    {"attn_output", "self_attn.o_proj", kBias},
};

// Newer files have kv_b_proj in two halves, for which transformers has no names.
constexpr GgufModule kLatentAttention[] = {
    {"attn_norm", "input_layernorm"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_q_a", "self_attn.q_a_proj"},
    {"attn_q_a_norm", "self_attn.q_a_layernorm"},
    {"attn_q_b", "self_attn.q_b_proj"},
    {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
    {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
    {"attn_kv_b", "self_attn.kv_b_proj"},
    {"attn_k_b", "self_attn.k_b_proj"},
    {"attn_v_b", "self_attn.v_b_proj"},
    {"attn_output", "self_attn.o_proj"},
};

constexpr GgufModule kFeedForward[] = {
    {"ffn_norm", "post_attention_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
};

constexpr GgufModule kGemmaFeedForward[] = {
    {"post_attention_norm", "post_attention_layernorm"},
    {"ffn_norm", "pre_feedforward_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    {"post_ffw_norm", "post_feedforward_layernorm"},
};

constexpr GgufModule kQwenSharedExpert[] = {
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
    {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
    {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
};

constexpr GgufModule kDeepSeekSharedExperts[] = {
    {.gguf = "exp_probs_b",
     .hugging_face = "mlp.gate.e_score_correction_bias",
     .is_bare_bias = true},
    {"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
    {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
    {"ffn_down_shexp", "mlp.shared_experts.down_proj"},
};

constexpr GgufModule kPhi3Layer[] = {
    {"attn_norm", "input_layernorm"},    {"attn_qkv", "self_attn.qkv_proj"},
    {"attn_output", "self_attn.o_proj"}, {"ffn_norm", "post_attention_layernorm"},
    {"ffn_up", "mlp.gate_up_proj"},      {"ffn_down", "mlp.down_proj"},
};

constexpr GgufModule kGptNeoXModules[] = {
    {"token_embd", "gpt_neox.embed_in"},
    {"output_norm", "gpt_neox.final_layer_norm", kBias},
    {"output", "embed_out"},
};

constexpr GgufModule kGptNeoXLayer[] = {
    {"attn_norm", "input_layernorm", kBias},
    {.gguf = "attn_qkv",
     .hugging_face = "attention.query_key_value",
     .may_have_bias = true,
     .sorted_qkv = true},
    {"attn_output", "attention.dense", kBias},
    {"ffn_norm", "post_attention_layernorm", kBias},
    {"ffn_up", "mlp.dense_h_to_4h", kBias},
    {"ffn_down", "mlp.dense_4h_to_h", kBias},
};

constexpr GgufModule kGpt2Modules[] = {
    {"token_embd", "transformer.wte"},
    {"position_embd", "transformer.wpe"},
    {"output_norm", "transformer.ln_f", kBias},
    {"output", "lm_head"},
};

constexpr GgufModule kGpt2Layer[] = {
    {"attn_norm", "ln_1", kBias},          {"attn_qkv", "attn.c_attn", kBias},
    {"attn_output", "attn.c_proj", kBias}, {"ffn_norm", "ln_2", kBias},
    {"ffn_up", "mlp.c_fc", kBias},         {"ffn_down", "mlp.c_proj", kBias},
};

constexpr GgufModule kExperts[] = {
    {"ffn_gate_inp", "mlp.gate"},
    {"ffn_gate_exps", "mlp.experts.*.gate_proj"},
    {"ffn_up_exps", "mlp.experts.*.up_proj"},
    {"ffn_down_exps", "mlp.experts.*.down_proj"},
    {"ffn_gate_up_exps", "mlp.experts.gate_up_proj"},
    {"ffn_down_exps", "mlp.experts.down_proj"},
};

using enum GgufDialect;
constexpr std::string_view kLayers = "model.layers";

constexpr GgufArchitecture kArchitectures[] = {
    {"gpt2", "gpt2", kGpt2, kGpt2Modules, "transformer.h", {kGpt2Layer}},
    {"llama", "llama", kLlama, kLlamaModules, kLayers, {kLlamaLayer}},
    {"qwen2", "qwen2", kLlama, kLlamaModules, kLayers, {kQwen2Attention, kFeedForward}},
    {"qwen3", "qwen3", kLlama, kLlamaModules, kLayers, {kQwen3Attention, kFeedForward}},
    {"deepseek2",
     "deepseek_v2",
     kDeepSeek,
     kLlamaModules,
     kLayers,
     {kLatentAttention, kFeedForward, kDeepSeekSharedExperts}},
    {"gemma2", "gemma2", kGemma, kLlamaModules, kLayers, {kQwen2Attention, kGemmaFeedForward}},
    {"gemma3", "gemma3_text", kGemma, kLlamaModules, kLayers, {kQwen3Attention, kGemmaFeedForward}},
    {"gptneox", "gpt_neox", kGptNeoX, kGptNeoXModules, "gpt_neox.layers", {kGptNeoXLayer}},
    {"phi3", "phi3", kPhi3, kLlamaModules, kLayers, {kPhi3Layer}},
    {"qwen2moe",
     "qwen2_moe",
     kQwenMoe,
     kLlamaModules,
     kLayers,
     {kQwen2Attention, kFeedForward, kQwenSharedExpert}},
    {"qwen3moe", "qwen3_moe", kQwenMoe, kLlamaModules, kLayers, {kQwen3Attention, kFeedForward}},
};

}  // namespace

std::span<const GgufModule> GgufExpertModules() { return kExperts; }

absl::StatusOr<const GgufArchitecture*> FindGgufArchitecture(const Config& metadata) {
  ABSL_ASSIGN_OR_RETURN(const auto type, metadata.Get<std::string>("general.type", "model"));
  if (type != "model") return metadata.Unsupported("general.type", "the file must hold a model");
  constexpr std::string_view kKey = "general.architecture";
  ABSL_ASSIGN_OR_RETURN(const auto name, metadata.Get<std::string>(kKey));
  std::string known;
  for (const GgufArchitecture& architecture : kArchitectures) {
    if (architecture.name == name) return &architecture;
    absl::StrAppend(&known, known.empty() ? "" : ", ", architecture.name);
  }
  return metadata.Unsupported(kKey, absl::StrCat("Baton serves ", known));
}

}  // namespace baton
