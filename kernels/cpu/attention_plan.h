// Divides a batch's attention into tasks for the threads. Pure.
#pragma once

#include <vector>

#include "kernels/ops.h"

namespace baton::cpu {

// A context is cut at the multiples of this many tokens. Each segment is attended to afresh and the
// results are merged in order, whether one task does them all or each has its own.
inline constexpr int kSegmentTokens = 256;

// Some consecutive tokens of a sequence, with all the query heads that share one KV head. Its rows
// are [token][head of the group].
struct AttentionTask {
  int seq = 0;
  int kv_head = 0;
  int first_token = 0;  // In the batch.
  int num_tokens = 0;
  int first_position = 0;  // In the sequence; -1 for padding.
  int first_segment = 0;
  int num_segments = 0;
  // -1 if the task covers its whole context and writes the output. Otherwise the index of the
  // partial result that it leaves.
  int partial = -1;
};

struct AttentionPlan {
  std::vector<AttentionTask> tasks;
  // The tasks that were split: each merges one partial result per segment, from `partial` on.
  std::vector<AttentionTask> merges;
  int num_partials = 0;
};

// The most tokens in a task, when `group_size` query heads share a KV head.
int MaxTaskTokens(int group_size);

// Replaces `plan`, reusing its memory.
void PlanAttention(const Batch& batch, int num_kv_heads, int group_size, AttentionPlan& plan);

}  // namespace baton::cpu
