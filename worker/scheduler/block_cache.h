// The prefix cache over both tiers: the device's block pool, and the host slots behind it.
//
// A cached block that is about to be reused is first spilled to a slot, and a prefix found in slots
// is restored to blocks. The cache only notes these copies; the next step makes them, before all
// else. Not thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "proto/block_hash.h"
#include "worker/scheduler/block_pool.h"
#include "worker/scheduler/host_slots.h"

namespace baton {

// Steps are numbered from 1, in the order in which they are planned.
using StepNumber = int64_t;

struct TierCopy {
  BlockId block = 0;
  HostSlot slot = 0;
};

// All spills come before all restores. Within either list, no two copies have one destination.
struct TierCopies {
  std::vector<TierCopy> spills;
  std::vector<TierCopy> restores;
};

// A hash has entered the cache, or has left its last tier.
struct CacheChange {
  BlockHash hash;
  bool stored = false;
};

struct PrefixMatch {
  int num_blocks = 0;
  // The free blocks that holding them takes: one for each that nobody holds yet.
  int cost = 0;
};

class BlockCache {
 public:
  BlockCache(int num_blocks, int num_host_slots, bool record_changes);

  int num_blocks() const { return pool_.num_blocks(); }
  int num_free() const { return pool_.num_free(); }
  int num_used_host_slots() const { return host_.num_used(); }

  // The longest run from the start of `hashes` that is cached and costs at most `max_cost`.
  PrefixMatch Match(std::span<const BlockHash> hashes, int max_cost) const;
  // Holds a block for each hash of a run that Match has just found, within num_free().
  std::vector<BlockId> Acquire(std::span<const BlockHash> hashes);
  // Holds blocks that are held already.
  void Share(std::span<const BlockId> blocks);
  // Holds a free block, of which there must be one.
  BlockId Allocate();
  void Release(std::span<const BlockId> blocks) { pool_.Release(blocks); }
  // Makes a held block findable. It has its contents, or will have after LastStepOn(block).
  void Publish(BlockId block, const BlockHash& hash);

  // Notes that the next step writes the block.
  void MarkWritten(BlockId block) { last_steps_[block] = next_step_; }
  // The last step that writes or spills the block, which may be the one still to be planned.
  StepNumber LastStepOn(BlockId block) const { return last_steps_[block]; }
  bool has_copies() const { return !spills_.empty() || !restores_.empty(); }
  // Ends the planning of a step, which must make these copies.
  TierCopies CloseStep();

  // Those since the last call, in order.
  std::vector<CacheChange> TakeChanges() { return std::exchange(changes_, {}); }
  // Every cached hash, once.
  std::vector<BlockHash> Snapshot() const;

  // Aborts unless the cache is consistent and block i has ref_counts[i] holders.
  void CheckInvariants(std::span<const int> ref_counts) const;

 private:
  void Spill(BlockId block, const BlockHash& hash);
  void Record(const BlockHash& hash, bool stored);

  BlockPool pool_;
  // A restored block keeps its slot, so that evicting it again needs no copy.
  HostSlots host_;
  const bool record_changes_;
  std::vector<CacheChange> changes_;

  StepNumber next_step_ = 1;
  std::vector<StepNumber> last_steps_;  // By block.
  // The next step's copies, by destination: a later one replaces an earlier one.
  std::map<HostSlot, BlockId> spills_;
  std::map<BlockId, HostSlot> restores_;
  // What its restores read, and its spills therefore must not overwrite.
  absl::flat_hash_set<HostSlot> locked_slots_;
};

}  // namespace baton
