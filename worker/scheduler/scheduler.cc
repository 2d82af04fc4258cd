#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/log/check.h"
#include "kernels/kv_layout.h"

namespace baton {
namespace {

int BlocksFor(int num_tokens) { return CeilDiv(num_tokens, kBlockSize); }

// The hash of a block whose tokens are all known.
const BlockHash& HashOfBlock(Sequence& sequence, int index) {
  std::vector<BlockHash>& hashes = sequence.block_hashes;
  while (std::ssize(hashes) <= index) {
    const auto tokens = std::span(sequence.tokens).subspan(hashes.size() * kBlockSize, kBlockSize);
    hashes.push_back(ChainHash(hashes.empty() ? sequence.root_hash : hashes.back(), tokens));
  }
  return hashes[index];
}

Finish FinishOf(const Sequence& sequence) {
  if (sequence.stop_tokens.contains(sequence.tokens.back())) return Finish::kStop;
  return std::ssize(sequence.tokens) == sequence.max_length ? Finish::kLength : Finish::kNone;
}

}  // namespace

Scheduler::Scheduler(const SchedulerConfig& config)
    : config_(config), pool_(config.num_blocks), free_rows_(config.max_num_seqs) {
  std::iota(free_rows_.rbegin(), free_rows_.rend(), 0);
}

SequenceId Scheduler::Submit(SequenceRequest request) {
  CHECK(!request.tokens.empty());
  CHECK_LT(std::ssize(request.tokens), request.max_length);
  CHECK_LE(BlocksFor(request.max_length), pool_.num_blocks());
  const SequenceId id = next_id_++;
  waiting_.emplace(id, Sequence{std::move(request), id});
  return id;
}

void Scheduler::Cancel(SequenceId id) { End(id); }

const StepPlan* Scheduler::Plan() {
  StepPlan plan;
  plan.entries.reserve(running_.size());
  // A newcomer must not take the blocks that a running sequence is waiting for.
  if (PlanRunning(plan)) PlanWaiting(plan);
  if (plan.entries.empty()) return nullptr;
  return &in_flight_.emplace_back(std::move(plan));
}

// Returns whether there were blocks for all. The budget always suffices: a sequence is admitted
// only to a step that all the older ones are in, so only the youngest can be in mid-prompt.
bool Scheduler::PlanRunning(StepPlan& plan) {
  bool had_blocks = true;
  for (auto& [id, sequence] : running_) {
    if (sequence.length() == sequence.max_length) continue;  // Its last token is in flight.
    if (Grow(sequence)) {
      AddEntry(sequence, /*admitted=*/false, plan);
    } else {
      had_blocks = false;
    }
  }
  return had_blocks;
}

void Scheduler::PlanWaiting(StepPlan& plan) {
  while (!waiting_.empty() && plan.num_tokens < config_.max_num_batched_tokens) {
    Sequence& sequence = waiting_.begin()->second;
    if (!Admit(sequence)) return;
    running_.insert(waiting_.extract(waiting_.begin()));
    AddEntry(sequence, /*admitted=*/true, plan);
  }
}

void Scheduler::AddEntry(Sequence& sequence, bool admitted, StepPlan& plan) {
  const int remaining = sequence.length() - sequence.num_planned_tokens;
  const int num_tokens = std::min(remaining, config_.max_num_batched_tokens - plan.num_tokens);
  CHECK_GT(num_tokens, 0);
  const bool samples = num_tokens == remaining;
  plan.entries.push_back({.sequence = &sequence,
                          .start = sequence.num_planned_tokens,
                          .num_tokens = num_tokens,
                          .admitted = admitted,
                          .samples = samples});
  plan.num_tokens += num_tokens;
  plan.num_samples += samples;
  sequence.num_planned_tokens += num_tokens;
  sequence.num_unseen_tokens += samples;
  ++sequence.num_steps_in_flight;
  // Each layer stores all of a step's KV before it attends, so even this step may share the blocks.
  PublishFullBlocks(sequence);
}

// Gives a running sequence room for all its tokens, at the cost of younger ones. If that fails it
// sits this step out: blocks are about to come back, or it is itself the youngest.
bool Scheduler::Grow(Sequence& sequence) {
  if (std::ssize(sequence.block_table) == BlocksFor(sequence.length())) return true;
  while (pool_.num_free() == 0) {
    if (num_draining_ > 0 || running_.rbegin()->first == sequence.id) return false;
    PreemptYoungest();
  }
  sequence.block_table.push_back(pool_.Allocate());
  return true;
}

// Gives a waiting sequence a row and the blocks for all its tokens, so that a prompt once begun
// never has to wait for memory.
bool Scheduler::Admit(Sequence& sequence) {
  if (free_rows_.empty() || sequence.num_steps_in_flight > 0) return false;
  std::vector<BlockId> table = FindCachedPrefix(sequence);
  const int num_hits = static_cast<int>(table.size());
  const int num_blocks = BlocksFor(sequence.length());
  const auto num_shared =
      std::ranges::count_if(table, [&](BlockId id) { return !pool_.IsFree(id); });
  // A spare block for each running sequence keeps the newcomer from being preempted right away.
  if (num_blocks - num_shared + num_running() > pool_.num_free()) return false;

  for (const BlockId id : table) pool_.Acquire(id);
  while (std::ssize(table) < num_blocks) table.push_back(pool_.Allocate());
  sequence.block_table = std::move(table);
  sequence.num_planned_tokens = num_hits * kBlockSize;
  sequence.num_published_blocks = num_hits;
  sequence.row = free_rows_.back();
  free_rows_.pop_back();

  if (sequence.num_cached_tokens < 0) {
    sequence.num_cached_tokens = std::min(sequence.num_planned_tokens, sequence.num_prompt_tokens);
    counters_.prompt_tokens += sequence.num_prompt_tokens;
    counters_.prefix_cache_hits += sequence.num_cached_tokens;
    if (config_.enable_prefix_caching) counters_.prefix_cache_queries += sequence.num_prompt_tokens;
  }
  return true;
}

std::vector<BlockId> Scheduler::FindCachedPrefix(Sequence& sequence) const {
  std::vector<BlockId> table;
  if (!config_.enable_prefix_caching) return table;
  // The last token is always computed, for its logits, and a shared block is never written to.
  const int max_hits = (sequence.length() - 1) / kBlockSize;
  for (int index = 0; index < max_hits; ++index) {
    const std::optional<BlockId> id = pool_.Find(HashOfBlock(sequence, index));
    if (!id) break;
    table.push_back(*id);
  }
  return table;
}

// Publishes the blocks whose tokens are all planned and all known.
void Scheduler::PublishFullBlocks(Sequence& sequence) {
  if (!config_.enable_prefix_caching) return;
  const int num_known = static_cast<int>(sequence.tokens.size());
  const int num_full = std::min(sequence.num_planned_tokens, num_known) / kBlockSize;
  for (int& index = sequence.num_published_blocks; index < num_full; ++index) {
    pool_.Publish(sequence.block_table[index], HashOfBlock(sequence, index));
  }
}

// It is recomputed later, from whichever of its blocks are still cached.
void Scheduler::PreemptYoungest() {
  Queue::node_type youngest = running_.extract(std::prev(running_.end()));
  Evict(youngest.mapped());
  waiting_.insert(std::move(youngest));
  ++counters_.preemptions;
}

std::vector<TokenOutput> Scheduler::Commit(std::span<const int32_t> tokens) {
  CHECK(!in_flight_.empty());
  const StepPlan& plan = in_flight_.front();
  CHECK_EQ(std::ssize(tokens), plan.num_samples);
  std::vector<TokenOutput> outputs;
  outputs.reserve(tokens.size());
  int sample_index = 0;
  for (const StepEntry& entry : plan.entries) {
    Sequence& sequence = *entry.sequence;
    const SequenceId id = sequence.id;
    if (entry.samples && !ended_.contains(id)) {
      --sequence.num_unseen_tokens;
      sequence.tokens.push_back(tokens[sample_index]);
      PublishFullBlocks(sequence);
      outputs.push_back({.id = id, .sample_index = sample_index, .finish = FinishOf(sequence)});
      if (outputs.back().finish != Finish::kNone) End(id);
    }
    sample_index += entry.samples;
    if (--sequence.num_steps_in_flight == 0 && !running_.contains(id)) {
      --num_draining_;
      Release(sequence);
      ended_.erase(id);
    }
  }
  in_flight_.pop_front();
  counters_.generation_tokens += std::ssize(outputs);
  ++counters_.steps;
  return outputs;
}

void Scheduler::End(SequenceId id) {
  Queue::node_type node = running_.extract(id);
  if (node) {
    Evict(node.mapped());
  } else {
    node = waiting_.extract(id);
  }
  if (node && node.mapped().num_steps_in_flight > 0) ended_.insert(std::move(node));
}

// Takes back what a sequence held while it ran: now, or when its last step commits.
void Scheduler::Evict(Sequence& sequence) {
  if (sequence.num_steps_in_flight > 0) {
    ++num_draining_;
  } else {
    Release(sequence);
  }
}

void Scheduler::Release(Sequence& sequence) {
  pool_.Release(sequence.block_table);
  sequence.block_table.clear();
  sequence.num_planned_tokens = 0;
  sequence.num_published_blocks = 0;
  free_rows_.push_back(std::exchange(sequence.row, kNoRow));
}

void Scheduler::CheckInvariants() const {
  absl::flat_hash_map<const Sequence*, int> num_steps;
  for (const StepPlan& plan : in_flight_) {
    CHECK_LE(plan.num_tokens, config_.max_num_batched_tokens);
    for (const StepEntry& entry : plan.entries) ++num_steps[entry.sequence];
  }

  std::vector<int> ref_counts(pool_.num_blocks());
  std::vector<int> rows = free_rows_;
  for (const Queue* queue : {&running_, &waiting_, &ended_}) {
    for (const auto& [id, sequence] : *queue) {
      CheckSequence(sequence);
      CHECK_EQ(sequence.num_steps_in_flight, num_steps[&sequence]);
      num_steps.erase(&sequence);
      const bool in_flight = sequence.num_steps_in_flight > 0;
      CHECK(queue != &ended_ || in_flight);
      CHECK_EQ(sequence.row != kNoRow, queue == &running_ || in_flight);
      if (sequence.row != kNoRow) rows.push_back(sequence.row);
      for (const BlockId block : sequence.block_table) ++ref_counts[block];
    }
  }
  CHECK(num_steps.empty()) << "a step in flight has outlived one of its sequences";
  pool_.CheckInvariants(ref_counts);

  std::ranges::sort(rows);
  CHECK_EQ(std::ssize(rows), config_.max_num_seqs);
  CHECK(std::ranges::adjacent_find(rows) == rows.end()) << "a row has two owners";
  CHECK_EQ(std::ssize(free_rows_) + num_running() + num_draining_, config_.max_num_seqs);
  if (!running_.empty() && !waiting_.empty()) {
    CHECK_LT(running_.rbegin()->first, waiting_.begin()->first);
  }
}

void Scheduler::CheckSequence(const Sequence& sequence) const {
  CHECK_LE(sequence.length(), sequence.max_length);
  CHECK_LT(sequence.num_planned_tokens, sequence.length());
  CHECK_LE(BlocksFor(sequence.num_planned_tokens), std::ssize(sequence.block_table));
  CHECK_LE(std::ssize(sequence.block_table), BlocksFor(sequence.length()));
  CHECK_LE(sequence.num_published_blocks * kBlockSize, sequence.num_planned_tokens);
  CHECK_EQ(sequence.row == kNoRow, sequence.block_table.empty());
}

}  // namespace baton
