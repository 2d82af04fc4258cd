// Llama 2 and 3, the many models that reuse their class (SmolLM2 is one), and Mistral.
#include "absl/status/status_macros.h"
#include "worker/model/families/families.h"

namespace baton {

absl::StatusOr<ModelSpec> LlamaSpec(const Config& config) {
  constexpr LlamaDefaults kDefaults = {
      .vocab_size = 32000, .intermediate_size = 11008, .max_position_embeddings = 2048};
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, LlamaLikeSpec(config, kDefaults));
  ABSL_RETURN_IF_ERROR(ReadAttentionBias(config, spec));
  ABSL_ASSIGN_OR_RETURN(spec.feed_forward_bias, config.Get<bool>("mlp_bias", false));
  return spec;
}

absl::StatusOr<ModelSpec> MistralSpec(const Config& config) {
  constexpr LlamaDefaults kDefaults = {.vocab_size = 32000,
                                       .intermediate_size = 14336,
                                       .max_position_embeddings = 131072,
                                       .num_key_value_heads = 8};
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, LlamaLikeSpec(config, kDefaults));
  ABSL_ASSIGN_OR_RETURN(const int window, ReadWindowSize(config));
  ABSL_RETURN_IF_ERROR(AssignWindows(config, window, EveryLayer, spec));
  return spec;
}

}  // namespace baton
