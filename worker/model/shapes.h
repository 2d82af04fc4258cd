// What a model asks of a back end and of the KV cache. Pure.
//
// For one rank of a group, every `spec` here is its LocalSpec.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels/adapter_ops.h"
#include "kernels/backend.h"
#include "kernels/kv_layout.h"
#include "worker/model/model_spec.h"

namespace baton {

// The largest step that a decoder will be given.
struct DecoderLimits {
  int max_num_tokens = 0;
  int max_num_seqs = 0;          // Also the most rows of logits.
  int max_model_len = 0;         // At most the spec's max_context.
  int max_adapters = 0;          // Slots on the device.
  int max_adapter_rank = 0;      // A multiple of kAdapterRankStep.
  bool batch_invariant = false;  // As in OpShapes.

  // The most that a step of so many tokens has.
  int MaxAdapterTiles(int num_tokens) const {
    return max_adapters == 0 ? 0
                             : std::min(num_tokens, max_adapters + num_tokens / kAdapterTileTokens);
  }
};

// For Backend::Prepare.
inline OpShapes OpShapesOf(const ModelSpec& spec, const DecoderLimits& limits, DType dtype) {
  return {.dtype = dtype,
          .num_heads = spec.num_heads,
          .num_kv_heads = spec.num_kv_heads,
          .head_dim = spec.head_dim,
          .max_num_tokens = limits.max_num_tokens,
          .max_num_seqs = limits.max_num_seqs,
          .batch_invariant = limits.batch_invariant,
          .latent_attention = spec.is_latent()};
}

// One layer's cache, as yet without memory or blocks. `dtype` is the back end's kv_dtype.
inline KvCache LayerCache(const ModelSpec& spec, DType dtype) {
  return {.dtype = dtype,
          .num_kv_heads = spec.num_kv_heads,
          .head_dim = spec.head_dim,
          .latent = spec.is_latent()};
}

// Every layer's cache in a pool.
inline std::vector<KvCache> LayerCaches(const ModelSpec& spec, DType dtype, const KvPool& pool) {
  std::vector<KvCache> caches(pool.num_layers, LayerCache(spec, dtype));
  for (int layer = 0; layer < pool.num_layers; ++layer) {
    caches[layer].data = static_cast<std::byte*>(pool.data) + pool.Offset(layer, 0);
    caches[layer].num_blocks = pool.num_blocks;
  }
  return caches;
}

}  // namespace baton
