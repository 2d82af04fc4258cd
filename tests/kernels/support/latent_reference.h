// What kernels/latent_ops.h says, in the manner of reference.h. Pure.
#pragma once

#include <vector>

#include "kernels/latent_ops.h"
#include "tests/kernels/support/host_matrix.h"
#include "tests/kernels/support/paged_batch.h"

namespace baton {

struct LatentInputs {
  LatentShape shape;
  HostMatrix rows;  // For each token its queries, and from `latent_col` on its latent and key.
  int latent_col = 0;
  HostMatrix key_up;
  HostMatrix value_up;
  std::vector<float> latent_gain;
  float epsilon = 0;
  HostMatrix cos_sin;
  float scale = 0;
};

// The cache, which has a row for each slot, after the batch's tokens are stored in `before`.
ExpectedMatrix ReferenceLatentStore(const LatentInputs& inputs, const HostBatch& batch,
                                    const HostMatrix& before, DType kv_dtype);

// `cache` holds the batch's tokens. The absorbed queries, the softmax weights and the sums of
// latents may be stored in `dtype`. Each output depends on thousands of those roundings, so they
// add up as a random walk: the tolerance is six times the root of the sum of their squared bounds.
ExpectedMatrix ReferenceLatentAttention(const LatentInputs& inputs, const HostBatch& batch,
                                        const HostMatrix& cache, DType dtype);

}  // namespace baton
