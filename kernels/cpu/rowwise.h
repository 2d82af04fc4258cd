// The ops that treat each token by itself, so that its result depends on neither the batch nor the
// number of threads. For the thread that leads `pool`.
#pragma once

#include <cstdint>

#include "kernels/cpu/thread_pool.h"
#include "kernels/latent_ops.h"
#include "kernels/ops.h"

namespace baton::cpu {

void Embed(const EmbedArgs& args, ThreadPool& pool);
void AddNorm(const AddNormArgs& args, ThreadPool& pool);
void RopeStore(const RopeStoreArgs& args, ThreadPool& pool);

// Stores the tokens in a latent cache, and writes the rotated end of each head of `absorbed`, which
// is [num_tokens, num_heads * cache.head_dim].
void LatentStore(const LatentAttentionArgs& args, const Matrix& absorbed, ThreadPool& pool);

// x = softcap * tanh(x / softcap)
void CapSoftly(float* x, int size, float softcap);
void CapSoftly(const Matrix& matrix, float softcap, ThreadPool& pool);

// One row of a matrix of floats.
inline float* RowOf(const Matrix& matrix, int64_t row) {
  return static_cast<float*>(matrix.data) + row * matrix.cols;
}

}  // namespace baton::cpu
