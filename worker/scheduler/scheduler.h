// Decides which tokens of which sequences each step computes, and in which KV blocks.
//
// There are no prefill and decode phases: a step spends one token budget on the sequences in order
// of rank, which is by priority and then by age. Memory goes by rank too: the last is preempted
// first. Steps may be planned before earlier ones are committed. Every planned step must run, in
// order: later steps read its KV. Only a step with drafts must be committed before the next is
// planned, since nobody knows how many tokens it adds.
//
// Pure: no clock, thread or I/O. Not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/block_hash.h"
#include "worker/scheduler/block_cache.h"
#include "worker/scheduler/sequence.h"

namespace baton {

struct SchedulerConfig {
  int num_blocks = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  // If off, a sequence reuses only the blocks that it had before preemption or was handed.
  bool enable_prefix_caching = true;
  int num_host_blocks = 0;
  SpeculationConfig speculation;
  // A sequence whose adapter can get none waits, and so do those behind it.
  int num_adapter_slots = 0;
};

// Totals since the start.
struct SchedulerCounters {
  // A sequence adds to these three once, however often it is preempted, and not at all if it
  // arrives with output: its prompt was counted where it began.
  int64_t prompt_tokens = 0;
  int64_t prefix_cache_queries = 0;  // In tokens, like the hits.
  int64_t prefix_cache_hits = 0;
  // Tokens computed other than by decoding, each time that they are.
  int64_t prefill_tokens = 0;
  int64_t generation_tokens = 0;
  int64_t preemptions = 0;
  int64_t steps = 0;
  int64_t blocks_spilled = 0;
  int64_t blocks_restored = 0;
  int64_t drafts = 0;
  int64_t draft_tokens = 0;
  std::vector<int64_t> accepted_by_position;  // In the draft.
};

using HoldId = uint64_t;

// The blocks of a prefix, kept for a hand-off. There may be none.
struct Hold {
  HoldId id = 0;
  std::vector<BlockId> blocks;
  std::vector<BlockHash> hashes;  // One for each block.
  // The blocks before this one are cached under their hashes. The rest wait for a peer's bytes.
  int num_filled = 0;
};

// Appends to `hashes`, which are those of the first blocks of `tokens`, those of its other full
// ones.
void ExtendBlockHashes(const BlockHash& root, std::span<const int32_t> tokens,
                       std::vector<BlockHash>& hashes);

class Scheduler {
 public:
  explicit Scheduler(const SchedulerConfig& config);

  // The request's max_length must fit in the pool, so that it can always finish alone. With a
  // `lease`, the sequence keeps that hold's filled blocks until it is admitted or a sequence ahead
  // of it needs them; the hold itself is still the caller's to release.
  SequenceId Submit(SequenceRequest request, std::optional<HoldId> lease = std::nullopt);
  // The sequence gives no more output. Does nothing if it has already ended.
  void Cancel(SequenceId id);

  // The next step, valid until it is committed. It may have copies and no entries. Null if nothing
  // can run before the next call that changes the scheduler; with no step in flight, that means
  // that there are no sequences, or that holds have the blocks which the first one needs.
  const StepPlan* Plan();
  // Ends the oldest step in flight. `tokens` has one token for each sample of its entries.
  std::vector<TokenOutput> Commit(std::span<const int32_t> tokens);

  // Holds. Each takes fewer blocks rather than those that sequences are about to need, and must be
  // released within a bounded time, since sequences may come to wait for it. The reference is valid
  // until then. Either kind may leave copies for the next Plan.

  // Holds the longest cached run from the start of `hashes`, for a peer to read.
  const Hold& Pin(std::span<const BlockHash> hashes);
  // Holds that run, and empty blocks for the hashes after it, for a peer to write.
  const Hold& Reserve(std::span<const BlockHash> hashes);
  // Publishes a hold's blocks up to `num_filled`, whose bytes are now in place, and frees the rest.
  void Fill(HoldId id, int num_filled);
  // Nothing may still be reading or writing its blocks. The filled ones stay cached.
  void Release(HoldId id);
  // Blocks are published when their step is planned, and reused before they have been spilled. So
  // only steps may read or write these blocks until num_committed_steps() has reached this number.
  StepNumber LastStepOn(std::span<const BlockId> blocks) const;

  // What has entered and left the cache since the last call, and all that it holds now. Both are
  // empty without prefix caching, since no new sequence would find those blocks.
  std::vector<CacheChange> TakeCacheChanges() { return cache_.TakeChanges(); }
  std::vector<BlockHash> CacheSnapshot() const;

  // Aborts if the state is inconsistent. Takes time in proportion to the pool.
  void CheckInvariants() const;

  int num_running() const { return static_cast<int>(running_.size()); }
  int num_waiting() const { return static_cast<int>(waiting_.size()); }
  int num_holds() const { return static_cast<int>(holds_.size()); }
  int num_used_blocks() const { return cache_.num_blocks() - cache_.num_free(); }
  int num_used_host_blocks() const { return cache_.num_used_host_slots(); }
  // Tokens to compute before every sequence decodes, those of the steps in flight included. For a
  // waiting sequence, it goes by what was cached when it began to wait.
  int64_t num_prefill_tokens() const { return num_prefill_tokens_; }
  int num_steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  StepNumber num_committed_steps() const { return counters_.steps; }
  const AdapterSlots& adapter_slots() const { return adapter_slots_; }
  const SchedulerCounters& counters() const { return counters_; }

 private:
  // A sequence keeps its address as it moves from one to another.
  using Queue = std::map<Rank, Sequence>;

  void PlanEntries(StepPlan& plan);
  void AddEntry(Sequence& sequence, bool admitted, int budget, StepPlan& plan);
  void AddDrafts(StepPlan& plan);
  void AddDraft(StepEntry& entry, std::span<const int32_t> tokens, StepPlan& plan);
  int JudgeDraft(Sequence& sequence, std::span<const int32_t> draft,
                 std::span<const int32_t> draws);
  bool Grow(Sequence& sequence);
  bool Admit(Sequence& sequence);
  bool MakeRoom(Sequence& sequence);
  int BlocksToAdmit(const Sequence& sequence) const;
  bool PreemptFor(const Sequence& sequence);
  void PreemptLast();
  bool DropLastInheritance(Rank rank);
  void DropInheritance(Sequence& sequence);
  std::span<const BlockHash> ReusableHashes(const Sequence& sequence) const;
  void PublishFullBlocks(Sequence& sequence);
  void CountAdmission(Sequence& sequence);
  void EstimatePrefill(Sequence& sequence);
  void SetPrefillTokens(Sequence& sequence, int num_tokens);
  void Evict(Sequence& sequence);
  void Vacate(Sequence& sequence);
  int NumSpareBlocks() const;
  Hold& HoldCached(std::span<const BlockHash> hashes);
  void CheckSequence(const Sequence& sequence) const;

  const SchedulerConfig config_;
  BlockCache cache_;
  std::vector<int> free_rows_;
  AdapterSlots adapter_slots_;
  SequenceId next_id_ = 0;
  Queue running_;
  Queue waiting_;
  // Finished or cancelled, but still part of a step in flight.
  Queue ended_;
  // Of the running and the waiting sequences.
  absl::flat_hash_map<SequenceId, Rank> ranks_;
  // The waiting sequences that have inherited blocks.
  std::map<Rank, Sequence*> heirs_;
  // Sequences, preempted or ended, that keep their blocks and row only until their steps commit.
  int num_draining_ = 0;
  int num_draining_blocks_ = 0;
  std::deque<StepPlan> in_flight_;
  HoldId next_hold_id_ = 1;
  std::map<HoldId, Hold> holds_;
  int64_t num_prefill_tokens_ = 0;
  SchedulerCounters counters_;
};

}  // namespace baton
