// Phi-3, 3.5 and 4: Llama with its matrices already stacked, LongRoPE, and perhaps only a part of
// each head rotated.
#include "absl/status/status_macros.h"
#include "worker/model/families/families.h"

namespace baton {

absl::StatusOr<ModelSpec> Phi3Spec(const Config& config) {
  constexpr LlamaDefaults kDefaults = {.vocab_size = 32064,
                                       .intermediate_size = 8192,
                                       .max_position_embeddings = 4096,
                                       .hidden_size = 3072,
                                       .rms_norm_eps = 1e-5,
                                       .rope = {.fraction = 1, .is_long_rope = true}};
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, LlamaLikeSpec(config, kDefaults));
  ABSL_ASSIGN_OR_RETURN(const int window, ReadWindowSize(config, /*fallback=*/0));
  ABSL_RETURN_IF_ERROR(AssignWindows(config, window, EveryLayer, spec));
  spec.names.qkv = {"self_attn.qkv_proj"};
  spec.names.up = {"mlp.gate_up_proj"};
  spec.names.up_holds_gate = true;
  return spec;
}

}  // namespace baton
