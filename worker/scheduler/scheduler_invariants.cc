// What must hold of a scheduler between any two calls.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/log/check.h"
#include "kernels/kv_layout.h"
#include "worker/scheduler/scheduler.h"

namespace baton {

void Scheduler::CheckInvariants() const {
  absl::flat_hash_map<const Sequence*, int> num_steps;
  int64_t num_prefill_tokens = 0;
  for (const StepPlan& plan : in_flight_) {
    CHECK_LE(plan.num_tokens, config_.max_num_batched_tokens);
    CHECK_LE(plan.num_samples, std::max(config_.max_num_seqs, config_.speculation.max_num_rows));
    for (const StepEntry& entry : plan.entries) ++num_steps[entry.sequence];
    num_prefill_tokens += plan.num_prefill_tokens;
  }

  std::vector<int> ref_counts(cache_.num_blocks());
  std::vector<int> rows = free_rows_;
  std::vector<int> slots;
  int64_t num_draining_blocks = 0;
  size_t num_heirs = 0;
  for (const Queue* queue : {&running_, &waiting_, &ended_}) {
    for (const auto& [rank, sequence] : *queue) {
      CheckSequence(sequence);
      CHECK_EQ(ranks_.contains(rank.id), queue != &ended_);
      CHECK_EQ(sequence.num_steps_in_flight, num_steps[&sequence]);
      num_steps.erase(&sequence);
      const bool in_flight = sequence.num_steps_in_flight > 0;
      CHECK(queue != &ended_ || in_flight);
      CHECK(queue == &waiting_ || sequence.inherited_blocks.empty());
      CHECK_EQ(sequence.row != kNoRow, queue == &running_ || in_flight);
      if (sequence.row != kNoRow) rows.push_back(sequence.row);
      if (sequence.adapter_slot != kNoSlot) slots.push_back(sequence.adapter_slot);
      for (const BlockId block : sequence.block_table) ++ref_counts[block];
      for (const BlockId block : sequence.inherited_blocks) ++ref_counts[block];
      if (queue != &running_) num_draining_blocks += std::ssize(sequence.block_table);
      num_heirs += !sequence.inherited_blocks.empty();
      num_prefill_tokens += sequence.num_prefill_tokens;
    }
  }
  for (const auto& [id, hold] : holds_) {
    CHECK_EQ(hold.blocks.size(), hold.hashes.size());
    for (const BlockId block : hold.blocks) ++ref_counts[block];
  }
  CHECK(num_steps.empty()) << "a step in flight has outlived one of its sequences";
  cache_.CheckInvariants(ref_counts);
  adapter_slots_.CheckInvariants(slots);
  CHECK_EQ(ranks_.size(), running_.size() + waiting_.size());
  CHECK_EQ(num_heirs, heirs_.size());
  CHECK_EQ(num_draining_blocks, num_draining_blocks_);
  CHECK_EQ(num_prefill_tokens, num_prefill_tokens_);

  std::ranges::sort(rows);
  CHECK_EQ(std::ssize(rows), config_.max_num_seqs);
  CHECK(std::ranges::adjacent_find(rows) == rows.end()) << "a row has two owners";
  CHECK_EQ(std::ssize(free_rows_) + num_running() + num_draining_, config_.max_num_seqs);
}

void Scheduler::CheckSequence(const Sequence& sequence) const {
  CHECK_LE(sequence.length(), sequence.max_length);
  CHECK_LT(sequence.num_planned_tokens, sequence.length());
  CHECK_LE(CeilDiv(sequence.num_planned_tokens, kBlockSize), std::ssize(sequence.block_table));
  const int reach =
      std::min(sequence.length() + config_.speculation.max_draft_tokens, sequence.max_length);
  CHECK_LE(std::ssize(sequence.block_table), CeilDiv(reach, kBlockSize));
  CHECK_LE(sequence.num_published_blocks * kBlockSize, sequence.num_planned_tokens);
  CHECK_GE(sequence.num_prefill_tokens, 0);
  CHECK_EQ(sequence.row == kNoRow, sequence.block_table.empty());
  CHECK_EQ(sequence.adapter_slot != kNoSlot, sequence.row != kNoRow && sequence.adapter != nullptr);
  CHECK_EQ(heirs_.contains(sequence.rank()), !sequence.inherited_blocks.empty());
}

}  // namespace baton
