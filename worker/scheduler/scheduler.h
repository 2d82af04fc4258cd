// Decides which tokens of which sequences each step computes, and in which KV blocks.
//
// There are no prefill and decode phases: a step spends one token budget on the running sequences,
// oldest first, and then on waiting ones in order of arrival. Steps may be planned before earlier
// ones are committed. Every planned step must run, in order: later steps read its KV.
//
// Pure: no clock, thread or I/O. Not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "worker/scheduler/block_pool.h"
#include "worker/scheduler/sequence.h"

namespace baton {

struct SchedulerConfig {
  int num_blocks = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  bool enable_prefix_caching = true;
};

// Totals since the start. A sequence adds to the first three once, however often it is preempted.
struct SchedulerCounters {
  int64_t prompt_tokens = 0;
  int64_t prefix_cache_queries = 0;  // In tokens, like the hits.
  int64_t prefix_cache_hits = 0;
  int64_t generation_tokens = 0;
  int64_t preemptions = 0;
  int64_t steps = 0;
};

class Scheduler {
 public:
  explicit Scheduler(const SchedulerConfig& config);

  // The request's max_length must fit in the pool, so that it can always finish alone.
  SequenceId Submit(SequenceRequest request);
  // The sequence gives no more output. Does nothing if it has already ended.
  void Cancel(SequenceId id);

  // The next step, valid until it is committed. Null if nothing can run before the next Commit or
  // Submit; with no step in flight, that means that there are no sequences.
  const StepPlan* Plan();
  // Ends the oldest step in flight. `tokens` has one token for each of its entries that samples.
  std::vector<TokenOutput> Commit(std::span<const int32_t> tokens);

  // Aborts if the state is inconsistent. Takes time in proportion to the pool.
  void CheckInvariants() const;

  int num_running() const { return static_cast<int>(running_.size()); }
  int num_waiting() const { return static_cast<int>(waiting_.size()); }
  int num_used_blocks() const { return pool_.num_blocks() - pool_.num_free(); }
  int num_steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  const SchedulerCounters& counters() const { return counters_; }

 private:
  // Oldest first. A sequence keeps its address as it moves from one to another.
  using Queue = std::map<SequenceId, Sequence>;

  bool PlanRunning(StepPlan& plan);
  void PlanWaiting(StepPlan& plan);
  void AddEntry(Sequence& sequence, bool admitted, StepPlan& plan);
  bool Grow(Sequence& sequence);
  bool Admit(Sequence& sequence);
  std::vector<BlockId> FindCachedPrefix(Sequence& sequence) const;
  void PublishFullBlocks(Sequence& sequence);
  void PreemptYoungest();
  void End(SequenceId id);
  void Evict(Sequence& sequence);
  void Release(Sequence& sequence);
  void CheckSequence(const Sequence& sequence) const;

  const SchedulerConfig config_;
  BlockPool pool_;
  std::vector<int> free_rows_;
  SequenceId next_id_ = 0;
  // Every running sequence is older than every waiting one.
  Queue running_;
  Queue waiting_;
  // Finished or cancelled, but still part of a step in flight.
  Queue ended_;
  // Sequences, preempted or ended, that keep their blocks and row only until their steps commit.
  int num_draining_ = 0;
  std::deque<StepPlan> in_flight_;
  SchedulerCounters counters_;
};

}  // namespace baton
