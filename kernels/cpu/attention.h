// Paged attention, with one kernel for prefill and decode. For the thread that leads the pool.
//
// A context is walked in chunks that start at fixed positions, and a token that a query cannot see
// adds an exact zero. So on one instruction set a query's output has the same bits whether it is
// prefilled or decoded, in any batch and on any number of threads.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "hwy/aligned_allocator.h"
#include "kernels/backend.h"
#include "kernels/cpu/attention_plan.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/ops.h"

namespace baton::cpu {

// The kernel's narrowest vector; head sizes are multiples of it.
inline constexpr int kHeadDimMultiple = 8;

// Tokens whose keys and values are in the L1 cache at a time.
inline constexpr int kChunkTokens = 64;
static_assert(kSegmentTokens % kChunkTokens == 0);

// The size of a running softmax: an output, a maximum and a mass for each row, in whole cache
// lines.
constexpr int64_t SoftmaxFloats(int rows, int head_dim) {
  return RoundUp(rows * (head_dim + 2), 16);
}

// One thread's working memory, for tasks of up to `rows` rows.
struct AttentionScratch {
  AttentionScratch(int rows, int head_dim);

  hwy::AlignedVector<float> queries;   // [rows][head_dim], scaled.
  hwy::AlignedVector<float> widened;   // [kChunkTokens][2][head_dim], from an FP8 cache.
  hwy::AlignedVector<float> keys;      // [head_dim][kChunkTokens]
  std::vector<const float*> key_rows;  // The rows of `keys`.
  hwy::AlignedVector<float> segment;   // The softmax over one segment.
  hwy::AlignedVector<float> total;     // The softmax over the segments so far.
};

class PagedAttention {
 public:
  // `pool` must outlive this. A head's output is its first `value_dim` elements, which are fewer
  // than head_dim only with a latent cache. The output may then replace the queries.
  PagedAttention(const OpShapes& shapes, int value_dim, ThreadPool& pool);

  void Plan(const Batch& batch);
  void Run(const AttentionArgs& args);

 private:
  ThreadPool& pool_;
  int num_kv_heads_;
  int group_size_;
  int head_dim_;
  int value_dim_;
  AttentionPlan plan_;
  // The results of split tasks. Grows to the largest plan.
  hwy::AlignedVector<float> partials_;
  std::vector<std::unique_ptr<AttentionScratch>> scratch_;  // By thread.
};

}  // namespace baton::cpu
