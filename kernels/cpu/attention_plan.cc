#include "kernels/cpu/attention_plan.h"

#include <algorithm>

namespace baton::cpu {
namespace {

// Enough rows to repay fetching and transposing the keys, and few enough to stay in the L2 cache.
constexpr int kTaskRows = 96;

// One token has too few rows to divide, so its context is divided instead.
void SplitBySegment(AttentionTask task, AttentionPlan& plan) {
  task.partial = plan.num_partials;
  plan.merges.push_back(task);
  const int num_segments = task.num_segments;
  task.num_segments = 1;
  for (task.first_segment = 0; task.first_segment < num_segments; ++task.first_segment) {
    task.partial = plan.num_partials++;
    plan.tasks.push_back(task);
  }
}

}  // namespace

int MaxTaskTokens(int group_size) { return CeilDiv(kTaskRows, group_size); }

void PlanAttention(const Batch& batch, int num_kv_heads, int group_size, AttentionPlan& plan) {
  plan.tasks.clear();
  plan.merges.clear();
  plan.num_partials = 0;
  const int task_tokens = MaxTaskTokens(group_size);
  for (int seq = 0; seq < batch.num_seqs; ++seq) {
    const int end_token = batch.query_starts[seq + 1];
    for (int kv_head = 0; kv_head < num_kv_heads; ++kv_head) {
      for (int token = batch.query_starts[seq]; token < end_token; token += task_tokens) {
        AttentionTask task{.seq = seq,
                           .kv_head = kv_head,
                           .first_token = token,
                           .num_tokens = std::min(task_tokens, end_token - token),
                           .first_position = batch.seq_lens[seq] - (end_token - token)};
        task.num_segments = CeilDiv(task.first_position + task.num_tokens, kSegmentTokens);
        if (task.num_tokens == 1 && task.num_segments > 1) {
          SplitBySegment(task, plan);
        } else {
          plan.tasks.push_back(task);
        }
      }
    }
  }
}

}  // namespace baton::cpu
