// Multi-head latent attention. It keeps to what backend.h and ops.h say of every op.
#pragma once

#include "absl/status/status.h"
#include "kernels/kv_layout.h"
#include "kernels/ops.h"
#include "kernels/tensor.h"

namespace baton {

// A token is cached as one latent vector and one rotated key, which all heads share.
struct LatentShape {
  int num_heads = 0;
  int latent_dim = 0;
  int rotary_dim = 0;
  int key_dim = 0;  // Of the part of a head's query and key that is not rotated.
  int value_dim = 0;
};

// Stores each token's latent, RMS-normalised, and its key, rotated as RopeStore would. Then attends
// causally over the cache, where head h sees a token's key as (key_up[h]^T * latent, rotated key)
// and its value as value_up[h] * latent. Neither is ever formed: the query is multiplied by
// key_up[h] instead, and the weighted sum of latents by value_up[h].
struct LatentAttentionArgs {
  Matrix out;  // [num_tokens, num_heads * value_dim]
  // [num_tokens, at least num_heads * (key_dim + rotary_dim)]: each head ends with what is rotated.
  Matrix queries;
  // A token's latent and then its key start at `latent_col`. It may be the same as `queries`.
  Matrix latents;
  int latent_col = 0;
  Batch batch;
  KvCache cache;  // Latent, with a head_dim of latent_dim + rotary_dim.
  LatentShape shape;
  // Both are plain: [num_heads * latent_dim, key_dim] and [num_heads * value_dim, latent_dim].
  Weight key_up;
  Weight value_up;
  const float* latent_gain = nullptr;  // [latent_dim]
  float epsilon = 0;
  const float* cos_sin = nullptr;  // [position][rotary_dim]
  float scale = 0;                 // Multiplies q . k
};

class LatentOps {
 public:
  virtual ~LatentOps() = default;

  // Refuses what the kernels cannot run, and reserves their workspace. Called once, before the ops.
  virtual absl::Status Prepare(const LatentShape& shape) = 0;

  // Once per step, in place of Backend::PlanAttention.
  virtual void Plan(const Batch& batch) = 0;
  virtual void Attend(const LatentAttentionArgs& args) = 0;
};

}  // namespace baton
