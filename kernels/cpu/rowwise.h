// The ops that treat each token by itself, so that its result depends on neither the batch nor the
// number of threads. For the thread that leads `pool`.
#pragma once

#include <cstdint>

#include "kernels/cpu/thread_pool.h"
#include "kernels/ops.h"

namespace baton::cpu {

void Embed(const EmbedArgs& args, ThreadPool& pool);
void AddNorm(const AddNormArgs& args, ThreadPool& pool);
void RopeStore(const RopeStoreArgs& args, ThreadPool& pool);

// One row of a matrix of floats.
inline float* RowOf(const Matrix& matrix, int64_t row) {
  return static_cast<float*>(matrix.data) + row * matrix.cols;
}

}  // namespace baton::cpu
