#include "worker/scheduler/block_cache.h"

#include <optional>

#include "absl/log/check.h"

namespace baton {

BlockCache::BlockCache(int num_blocks, int num_host_slots, bool record_changes)
    : pool_(num_blocks),
      host_(num_host_slots),
      record_changes_(record_changes),
      last_steps_(num_blocks) {}

PrefixMatch BlockCache::Match(std::span<const BlockHash> hashes, int max_cost) const {
  PrefixMatch match;
  for (const BlockHash& hash : hashes) {
    const std::optional<BlockId> block = pool_.Find(hash);
    if (!block && !host_.Find(hash)) break;
    const int cost = match.cost + (!block || pool_.IsFree(*block));
    if (cost > max_cost) break;
    match = {.num_blocks = match.num_blocks + 1, .cost = cost};
  }
  return match;
}

std::vector<BlockId> BlockCache::Acquire(std::span<const BlockHash> hashes) {
  // Allocating evicts from both tiers, so the whole run is secured first. Going backwards leaves
  // the slots of its tail to be overwritten before those of its head.
  std::vector<BlockId> blocks(hashes.size());
  std::vector<std::pair<size_t, HostSlot>> on_host;
  for (size_t index = hashes.size(); index-- > 0;) {
    if (const std::optional<BlockId> block = pool_.Find(hashes[index])) {
      pool_.Acquire(*block);
      blocks[index] = *block;
    } else if (const std::optional<HostSlot> slot = host_.Find(hashes[index])) {
      host_.Touch(*slot);
      locked_slots_.insert(*slot);
      on_host.emplace_back(index, *slot);
    } else {
      CHECK(false) << "block " << index << " of the prefix is not cached";
    }
  }
  for (const auto& [index, slot] : on_host) {
    const BlockId block = Allocate();
    restores_[block] = slot;
    MarkWritten(block);
    pool_.Publish(block, hashes[index]);
    blocks[index] = block;
  }
  return blocks;
}

void BlockCache::Share(std::span<const BlockId> blocks) {
  for (const BlockId block : blocks) pool_.Acquire(block);
}

BlockId BlockCache::Allocate() {
  const std::optional<BlockHash> evicted = pool_.HashOf(pool_.next_free());
  const BlockId block = pool_.Allocate();
  if (evicted) Spill(block, *evicted);
  return block;
}

void BlockCache::Spill(BlockId block, const BlockHash& hash) {
  if (const std::optional<HostSlot> slot = host_.Find(hash)) {
    host_.Touch(*slot);
    return;
  }
  if (host_.num_slots() == 0 || locked_slots_.contains(host_.oldest())) {
    Record(hash, /*stored=*/false);
    return;
  }
  const HostSlot slot = host_.oldest();
  const std::optional<BlockHash>& displaced = host_.HashOf(slot);
  if (displaced && !pool_.Find(*displaced)) Record(*displaced, /*stored=*/false);
  host_.Store(slot, hash);
  spills_[slot] = block;
  last_steps_[block] = next_step_;
}

void BlockCache::Publish(BlockId block, const BlockHash& hash) {
  if (!pool_.Find(hash) && !host_.Find(hash)) Record(hash, /*stored=*/true);
  pool_.Publish(block, hash);
}

void BlockCache::Record(const BlockHash& hash, bool stored) {
  if (record_changes_) changes_.push_back({hash, stored});
}

TierCopies BlockCache::CloseStep() {
  TierCopies copies;
  for (const auto& [slot, block] : spills_) copies.spills.push_back({block, slot});
  for (const auto& [block, slot] : restores_) copies.restores.push_back({block, slot});
  spills_.clear();
  restores_.clear();
  locked_slots_.clear();
  ++next_step_;
  return copies;
}

std::vector<BlockHash> BlockCache::Snapshot() const {
  std::vector<BlockHash> hashes;
  for (BlockId block = 0; block < pool_.num_blocks(); ++block) {
    const std::optional<BlockHash>& hash = pool_.HashOf(block);
    if (hash && pool_.Find(*hash) == block) hashes.push_back(*hash);
  }
  for (HostSlot slot = 0; slot < host_.num_slots(); ++slot) {
    const std::optional<BlockHash>& hash = host_.HashOf(slot);
    if (hash && !pool_.Find(*hash)) hashes.push_back(*hash);
  }
  return hashes;
}

void BlockCache::CheckInvariants(std::span<const int> ref_counts) const {
  pool_.CheckInvariants(ref_counts);
  int num_used = 0;
  for (HostSlot slot = 0; slot < host_.num_slots(); ++slot) {
    const std::optional<BlockHash>& hash = host_.HashOf(slot);
    num_used += hash.has_value();
    if (hash) CHECK(host_.Find(*hash) == slot);
  }
  CHECK_EQ(num_used, host_.num_used());
  for (const auto& [slot, block] : spills_) CHECK_EQ(last_steps_[block], next_step_);
  for (const auto& [block, slot] : restores_) {
    CHECK_EQ(last_steps_[block], next_step_);
    CHECK(locked_slots_.contains(slot));
  }
}

}  // namespace baton
