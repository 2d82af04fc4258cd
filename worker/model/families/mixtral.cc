// Mixtral: Mistral with experts in every layer.
#include "absl/status/status_macros.h"
#include "worker/model/families/families.h"

namespace baton {

absl::StatusOr<ModelSpec> MixtralSpec(const Config& config) {
  constexpr LlamaDefaults kDefaults = {.vocab_size = 32000,
                                       .intermediate_size = 14336,
                                       .max_position_embeddings = 131072,
                                       .num_key_value_heads = 8,
                                       .rms_norm_eps = 1e-5,
                                       .rope = {.theta = 1e6}};
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, LlamaLikeSpec(config, kDefaults));
  ABSL_ASSIGN_OR_RETURN(const int window, ReadWindowSize(config, /*fallback=*/0));
  ABSL_RETURN_IF_ERROR(AssignWindows(config, window, EveryLayer, spec));
  ABSL_RETURN_IF_ERROR(ReadMixture(config,
                                   {.num_experts = 8,
                                    .top_k = 2,
                                    .width = spec.intermediate_size,
                                    .width_key = "intermediate_size"},
                                   spec));
  spec.mixture.rule.normalize = true;
  spec.names.other_mixture = {.router = "block_sparse_moe.gate",
                              .experts = "block_sparse_moe.experts",
                              .up = {"w1", "w3"},
                              .down = "w2"};
  PlaceExperts(EveryLayer, spec);
  return spec;
}

}  // namespace baton
