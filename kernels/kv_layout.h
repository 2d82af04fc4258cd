// The layout of the paged KV cache, which is the same on every back end.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/tensor.h"

namespace baton {

// Tokens per block: one tensor-core tile, and 4 KiB of contiguous bf16 at head size 128.
inline constexpr int kBlockSize = 16;

// One layer's cache: [num_blocks][2 (key, value)][num_kv_heads][kBlockSize][head_dim].
// The token at `offset` of `block` has the slot block * kBlockSize + offset. Slots past a
// sequence's length hold anything, NaN included, and never affect a result.
struct KvCache {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int num_blocks = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  // There is one head, and no values but its keys; see latent_ops.h.
  bool latent = false;

  constexpr int64_t tile_elements() const { return int64_t{kBlockSize} * head_dim; }
  constexpr int64_t block_elements() const {
    return (latent ? 1 : 2 * num_kv_heads) * tile_elements();
  }
  constexpr size_t block_bytes() const { return block_elements() * SizeOf(dtype); }

  // Where one head's [kBlockSize][head_dim] tile starts, in elements.
  constexpr int64_t KeyOffset(int block, int kv_head) const {
    return block * block_elements() + kv_head * tile_elements();
  }
  constexpr int64_t ValueOffset(int block, int kv_head) const {
    return KeyOffset(block, num_kv_heads + kv_head);
  }
};

// Every layer's cache, as opaque bytes: [num_layers][num_blocks][layer_block_bytes].
struct KvPool {
  void* data = nullptr;
  int num_layers = 0;
  int num_blocks = 0;
  size_t layer_block_bytes = 0;  // A multiple of 16.

  // Outside the pool a block is contiguous: [num_layers][layer_block_bytes].
  constexpr size_t block_bytes() const { return num_layers * layer_block_bytes; }
  constexpr size_t Offset(int layer, int block) const {
    return (static_cast<size_t>(layer) * num_blocks + block) * layer_block_bytes;
  }
};

}  // namespace baton
