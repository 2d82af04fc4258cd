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

constexpr GgufModule kQwen2Layer[] = {
    {"attn_norm", "input_layernorm"},      {"attn_q", "self_attn.q_proj", kBias},
    {"attn_k", "self_attn.k_proj", kBias}, {"attn_v", "self_attn.v_proj", kBias},
    {"attn_output", "self_attn.o_proj"},   {"ffn_norm", "post_attention_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},         {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
};

constexpr GgufModule kQwen3Layer[] = {
    {"attn_norm", "input_layernorm"},
    {"attn_q", "self_attn.q_proj", kBias},
    {"attn_k", "self_attn.k_proj", kBias},
    {"attn_v", "self_attn.v_proj", kBias},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"attn_output", "self_attn.o_proj", kBias},
    {"ffn_norm", "post_attention_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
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

constexpr GgufArchitecture kArchitectures[] = {
    {"gpt2", /*is_llama_like=*/false, kGpt2Modules, "transformer.h", kGpt2Layer},
    {"llama", /*is_llama_like=*/true, kLlamaModules, "model.layers", kLlamaLayer},
    {"qwen2", /*is_llama_like=*/true, kLlamaModules, "model.layers", kQwen2Layer},
    {"qwen3", /*is_llama_like=*/true, kLlamaModules, "model.layers", kQwen3Layer},
};

}  // namespace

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
