// Which of a checkpoint's modules make up each matrix that the decoder multiplies by. Pure.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/checkpoint/checkpoint.h"
#include "worker/model/model_spec.h"

namespace baton {

// The matrices of a layer that read one input each.
enum class Projection : uint8_t {
  kQkv,
  kAttentionOutput,
  kUp,
  kDown,
  // Only where latent attention compresses its queries.
  kQueryDown,
  kQueryUp,
  // A layer with experts has these in place of kUp and kDown.
  kSharedUp,
  kSharedDown,
  kExpertUp,
  kExpertDown,
};

// `spec`'s names, with those of their alternatives that the checkpoint has. The base_prefix is
// empty if the checkpoint is of the base model alone.
TensorNames NamesIn(const ModelSpec& spec, const Checkpoint& checkpoint);

// Such as "model.layers.3.".
std::string LayerPrefix(const TensorNames& names, int layer);

// Full names, in the order in which the modules are stacked. Only the last two kinds of projection
// look at `expert`.
std::vector<std::string> ModulesOf(const TensorNames& names, int layer, Projection projection,
                                   int expert = 0);

// For each row of the queries, then the keys and then the values, where the checkpoint's one module
// has it. Empty if that is their order anyway.
std::vector<int> QkvRowOrder(const ModelSpec& spec);

}  // namespace baton
