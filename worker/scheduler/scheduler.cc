#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/log/check.h"
#include "kernels/kv_layout.h"

namespace baton {
namespace {

constexpr int kAnyCost = std::numeric_limits<int>::max();

int BlocksFor(int num_tokens) { return CeilDiv(num_tokens, kBlockSize); }

Finish FinishOf(const Sequence& sequence) {
  if (sequence.stop_tokens.contains(sequence.tokens.back())) return Finish::kStop;
  return std::ssize(sequence.tokens) == sequence.max_length ? Finish::kLength : Finish::kNone;
}

}  // namespace

void ExtendBlockHashes(const BlockHash& root, std::span<const int32_t> tokens,
                       std::vector<BlockHash>& hashes) {
  while (hashes.size() < tokens.size() / kBlockSize) {
    const auto block = tokens.subspan(hashes.size() * kBlockSize, kBlockSize);
    hashes.push_back(ChainHash(hashes.empty() ? root : hashes.back(), block));
  }
}

Scheduler::Scheduler(const SchedulerConfig& config)
    : config_(config),
      cache_(config.num_blocks, config.num_host_blocks,
             /*record_changes=*/config.enable_prefix_caching),
      free_rows_(config.max_num_seqs),
      adapter_slots_(config.num_adapter_slots) {
  std::iota(free_rows_.rbegin(), free_rows_.rend(), 0);
  counters_.accepted_by_position.resize(config.speculation.max_draft_tokens);
}

SequenceId Scheduler::Submit(SequenceRequest request, std::optional<HoldId> lease) {
  CHECK(!request.tokens.empty());
  CHECK_LT(std::ssize(request.tokens), request.max_length);
  CHECK_LE(BlocksFor(request.max_length), cache_.num_blocks());
  const Rank rank = {request.priority, next_id_++};
  ranks_[rank.id] = rank;
  Sequence& sequence = waiting_[rank] = {std::move(request), rank.id};
  ExtendBlockHashes(sequence.root_hash, sequence.tokens, sequence.block_hashes);
  if (lease) {
    const Hold& hold = holds_.at(*lease);
    sequence.inherited_blocks.assign(hold.blocks.begin(), hold.blocks.begin() + hold.num_filled);
    sequence.num_own_blocks = hold.num_filled;
    cache_.Share(sequence.inherited_blocks);
    if (hold.num_filled > 0) heirs_[rank] = &sequence;
  }
  EstimatePrefill(sequence);
  return rank.id;
}

void Scheduler::Cancel(SequenceId id) {
  const auto rank = ranks_.extract(id);
  if (!rank) return;
  Queue::node_type node = running_.extract(rank.mapped());
  if (node) {
    Evict(node.mapped());
  } else {
    node = waiting_.extract(rank.mapped());
    DropInheritance(node.mapped());
  }
  SetPrefillTokens(node.mapped(), 0);
  if (node.mapped().num_steps_in_flight > 0) ended_.insert(std::move(node));
}

const StepPlan* Scheduler::Plan() {
  if (!in_flight_.empty() && !in_flight_.back().drafted.empty()) return nullptr;
  StepPlan plan;
  plan.entries.reserve(running_.size());
  PlanEntries(plan);
  if (plan.entries.empty() && !cache_.has_copies()) return nullptr;
  if (config_.speculation.drafter != nullptr) AddDrafts(plan);
  // The leading entries of one token get the decode kernels.
  const auto is_single = [](const StepEntry& entry) { return entry.num_tokens == 1; };
  if (!std::ranges::is_partitioned(plan.entries, is_single)) {
    std::ranges::stable_partition(plan.entries, is_single);
  }
  plan.copies = cache_.CloseStep();
  plan.slot_fills = adapter_slots_.TakeFills();
  counters_.blocks_spilled += std::ssize(plan.copies.spills);
  counters_.blocks_restored += std::ssize(plan.copies.restores);
  return &in_flight_.emplace_back(std::move(plan));
}

// Goes through the running and the waiting sequences together, by rank. Only those behind the
// present one are ever preempted. A prompt leaves a token for each running sequence behind it, so
// that urgent work slows other streams but does not stop them.
void Scheduler::PlanEntries(StepPlan& plan) {
  // Once one has gone without, no newcomer behind it may take the blocks that it is waiting for.
  bool admitting = true;
  int num_visited = 0;
  for (auto next = running_.begin(); plan.num_tokens < config_.max_num_batched_tokens &&
                                     plan.num_samples < config_.max_num_seqs;) {
    const bool admits = admitting && !waiting_.empty() &&
                        (next == running_.end() || waiting_.begin()->first < next->first);
    if (!admits && next == running_.end()) return;
    Sequence& sequence = admits ? waiting_.begin()->second : next->second;
    // With its last token in flight, a sequence has nothing left to plan.
    const bool complete = !admits && sequence.length() == sequence.max_length;
    const bool runs = !complete && (admits ? Admit(sequence) : Grow(sequence));
    admitting = admitting && (runs || complete);
    num_visited += runs || !admits;
    if (runs) {
      int left = config_.max_num_batched_tokens - plan.num_tokens;
      // Each token that is scored takes a row of logits, of which there is one for each sequence.
      if (sequence.is_scoring()) left = std::min(left, config_.max_num_seqs - plan.num_samples);
      AddEntry(sequence, admits, std::max(1, left - (num_running() - num_visited)), plan);
    }
    next = running_.upper_bound(sequence.rank());
  }
}

void Scheduler::AddEntry(Sequence& sequence, bool admitted, int budget, StepPlan& plan) {
  const int start = sequence.num_planned_tokens;
  const int remaining = sequence.length() - start;
  const int num_tokens = std::min(remaining, budget);
  CHECK_GT(num_tokens, 0);
  const bool samples = num_tokens == remaining;
  const int num_scored =
      sequence.is_scoring() ? std::max(0, start + num_tokens - samples - sequence.num_scored) : 0;
  plan.entries.push_back({.sequence = &sequence,
                          .start = start,
                          .num_tokens = num_tokens,
                          .admitted = admitted,
                          .samples = samples,
                          .num_scored = num_scored});
  plan.num_tokens += num_tokens;
  plan.num_samples += num_scored + samples;
  sequence.num_scored += num_scored;
  if (sequence.num_prefill_tokens > 0) {
    sequence.num_prefill_tokens -= num_tokens;
    plan.num_prefill_tokens += num_tokens;
  }
  sequence.num_planned_tokens += num_tokens;
  sequence.num_unseen_tokens += samples;
  ++sequence.num_steps_in_flight;
  for (int index = start / kBlockSize; index < BlocksFor(start + num_tokens); ++index) {
    cache_.MarkWritten(sequence.block_table[index]);
  }
  // Each layer stores all of a step's KV before it attends, so even this step may share the blocks.
  PublishFullBlocks(sequence);
}

// Gives a running sequence room for all its tokens, at the cost of those behind it. If that fails
// it sits this step out: blocks are about to come back, or it is itself the last.
bool Scheduler::Grow(Sequence& sequence) {
  if (std::ssize(sequence.block_table) >= BlocksFor(sequence.length())) return true;
  while (cache_.num_free() == 0) {
    if (num_draining_ > 0) return false;
    if (DropLastInheritance(sequence.rank())) continue;
    if (running_.rbegin()->first == sequence.rank()) return false;
    PreemptLast();
  }
  sequence.block_table.push_back(cache_.Allocate());
  return true;
}

// Gives the first waiting sequence a row and the blocks for all its tokens, so that a prompt once
// begun never has to wait for memory.
bool Scheduler::Admit(Sequence& sequence) {
  if (sequence.adapter != nullptr && !adapter_slots_.CanAcquire(*sequence.adapter)) return false;
  if (sequence.num_steps_in_flight > 0 || !MakeRoom(sequence)) return false;
  if (sequence.adapter != nullptr) sequence.adapter_slot = adapter_slots_.Acquire(sequence.adapter);
  const std::span<const BlockHash> hashes = ReusableHashes(sequence);
  const int num_hits = cache_.Match(hashes, kAnyCost).num_blocks;
  std::vector<BlockId>& table = sequence.block_table = cache_.Acquire(hashes.first(num_hits));
  DropInheritance(sequence);
  while (std::ssize(table) < BlocksFor(sequence.length())) table.push_back(cache_.Allocate());
  sequence.num_planned_tokens = num_hits * kBlockSize;
  sequence.num_published_blocks = num_hits;
  sequence.row = free_rows_.back();
  free_rows_.pop_back();
  SetPrefillTokens(sequence, sequence.length() - sequence.num_planned_tokens);
  if (sequence.num_cached_tokens < 0) CountAdmission(sequence);
  running_.insert(waiting_.extract(sequence.rank()));
  return true;
}

// Returns whether the first waiting sequence fits, having taken what it may from those behind it.
bool Scheduler::MakeRoom(Sequence& sequence) {
  const auto fits = [&] {
    return !free_rows_.empty() && BlocksToAdmit(sequence) <= cache_.num_free();
  };
  if (fits()) return true;
  while (PreemptFor(sequence)) {
    if (fits()) return true;
  }
  // While one ahead of it runs, or a step is about to return blocks, it can afford to wait.
  if (num_draining_ > 0 || (!running_.empty() && running_.begin()->first < sequence.rank())) {
    return false;
  }
  // Its own go last: they may be of other tokens than it has.
  while (DropLastInheritance(sequence.rank())) {
    if (fits()) return true;
  }
  DropInheritance(sequence);
  return fits();
}

// A spare block for each running sequence keeps the newcomer from being preempted right away.
int Scheduler::BlocksToAdmit(const Sequence& sequence) const {
  const PrefixMatch match = cache_.Match(ReusableHashes(sequence), kAnyCost);
  return BlocksFor(sequence.length()) - match.num_blocks + match.cost + num_running();
}

// Preempts as many less urgent sequences as should make room, or none if they all would not. Shared
// blocks make that a guess. Returns whether it preempted any.
bool Scheduler::PreemptFor(const Sequence& sequence) {
  if (running_.empty() || running_.rbegin()->first < sequence.rank()) return false;
  int missing_blocks = BlocksToAdmit(sequence) - cache_.num_free() - num_draining_blocks_;
  bool has_row = !free_rows_.empty() || num_draining_ > 0;
  int num_victims = 0;
  for (auto victim = running_.rbegin(); missing_blocks > 0 || !has_row; ++victim) {
    // With none ahead of it to wait for, it takes all that there is.
    if (victim == running_.rend()) break;
    if (victim->first < sequence.rank()) return false;
    missing_blocks -= static_cast<int>(victim->second.block_table.size()) + 1;
    has_row = true;
    ++num_victims;
  }
  for (int count = 0; count < num_victims; ++count) PreemptLast();
  return num_victims > 0;
}

// It resumes later, from whichever of its blocks are still cached in either tier.
void Scheduler::PreemptLast() {
  Sequence& sequence =
      waiting_.insert(running_.extract(std::prev(running_.end()))).position->second;
  Evict(sequence);
  EstimatePrefill(sequence);
  ++counters_.preemptions;
}

// Returns whether a sequence behind `rank` had any. Its blocks stay cached until they are reused.
bool Scheduler::DropLastInheritance(Rank rank) {
  if (heirs_.empty() || heirs_.rbegin()->first <= rank) return false;
  DropInheritance(*heirs_.rbegin()->second);
  return true;
}

void Scheduler::DropInheritance(Sequence& sequence) {
  cache_.Release(std::exchange(sequence.inherited_blocks, {}));
  heirs_.erase(sequence.rank());
}

std::span<const BlockHash> Scheduler::ReusableHashes(const Sequence& sequence) const {
  // The last token is always computed, for its logits, and a shared block is never written to.
  int count = (static_cast<int>(sequence.tokens.size()) - 1) / kBlockSize;
  if (!config_.enable_prefix_caching) count = std::min(count, sequence.num_own_blocks);
  if (sequence.is_scoring()) count = std::min(count, sequence.num_scored / kBlockSize);
  return std::span(sequence.block_hashes).first(count);
}

// Publishes the blocks whose tokens are all planned and all known.
void Scheduler::PublishFullBlocks(Sequence& sequence) {
  ExtendBlockHashes(sequence.root_hash, sequence.tokens, sequence.block_hashes);
  const int num_known = static_cast<int>(sequence.tokens.size());
  const int num_full = std::min(sequence.num_planned_tokens, num_known) / kBlockSize;
  for (int& index = sequence.num_published_blocks; index < num_full; ++index) {
    cache_.Publish(sequence.block_table[index], sequence.block_hashes[index]);
  }
  sequence.num_own_blocks = std::max(sequence.num_own_blocks, num_full);
}

void Scheduler::CountAdmission(Sequence& sequence) {
  sequence.num_cached_tokens = std::min(sequence.num_planned_tokens, sequence.num_prompt_tokens);
  if (sequence.length() > sequence.num_prompt_tokens) return;
  counters_.prompt_tokens += sequence.num_prompt_tokens;
  if (!config_.enable_prefix_caching) return;
  counters_.prefix_cache_queries += sequence.num_prompt_tokens;
  counters_.prefix_cache_hits += sequence.num_cached_tokens;
}

void Scheduler::EstimatePrefill(Sequence& sequence) {
  const int num_hits = cache_.Match(ReusableHashes(sequence), kAnyCost).num_blocks;
  SetPrefillTokens(sequence, sequence.length() - num_hits * kBlockSize);
}

void Scheduler::SetPrefillTokens(Sequence& sequence, int num_tokens) {
  num_prefill_tokens_ += num_tokens - std::exchange(sequence.num_prefill_tokens, num_tokens);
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
    const Rank rank = sequence.rank();
    const int next_sample_index = sample_index + entry.num_samples();
    for (int count = 0; count < entry.num_scored && !ended_.contains(rank); ++count) {
      outputs.push_back({.id = rank.id, .sample_index = sample_index++, .is_of_prompt = true});
    }
    if (entry.samples && !ended_.contains(rank)) {
      if (entry.num_drafted > 0) {
        const int num_accepted =
            JudgeDraft(sequence, plan.DraftOf(entry), tokens.subspan(sample_index));
        for (const int end = sample_index + num_accepted; sample_index < end; ++sample_index) {
          sequence.tokens.push_back(tokens[sample_index]);
          outputs.push_back({.id = rank.id, .sample_index = sample_index});
        }
      }
      --sequence.num_unseen_tokens;
      sequence.tokens.push_back(tokens[sample_index]);
      PublishFullBlocks(sequence);
      const Finish finish = FinishOf(sequence);
      outputs.push_back({.id = rank.id, .sample_index = sample_index, .finish = finish});
      if (finish != Finish::kNone) Cancel(rank.id);
    }
    sample_index = next_sample_index;
    if (--sequence.num_steps_in_flight == 0 && !running_.contains(rank)) {
      --num_draining_;
      num_draining_blocks_ -= static_cast<int>(sequence.block_table.size());
      Vacate(sequence);
      ended_.erase(rank);
    }
  }
  num_prefill_tokens_ -= plan.num_prefill_tokens;
  counters_.prefill_tokens += plan.num_prefill_tokens;
  counters_.generation_tokens += std::ranges::count(outputs, false, &TokenOutput::is_of_prompt);
  ++counters_.steps;
  in_flight_.pop_front();
  return outputs;
}

// Takes back what a sequence held while it ran: now, or when its last step commits.
void Scheduler::Evict(Sequence& sequence) {
  if (sequence.num_steps_in_flight > 0) {
    ++num_draining_;
    num_draining_blocks_ += static_cast<int>(sequence.block_table.size());
  } else {
    Vacate(sequence);
  }
}

void Scheduler::Vacate(Sequence& sequence) {
  cache_.Release(sequence.block_table);
  sequence.block_table.clear();
  sequence.num_planned_tokens = 0;
  sequence.num_published_blocks = 0;
  free_rows_.push_back(std::exchange(sequence.row, kNoRow));
  if (sequence.adapter != nullptr) {
    adapter_slots_.Release(std::exchange(sequence.adapter_slot, kNoSlot));
  }
}

std::vector<BlockHash> Scheduler::CacheSnapshot() const {
  return config_.enable_prefix_caching ? cache_.Snapshot() : std::vector<BlockHash>();
}

}  // namespace baton
