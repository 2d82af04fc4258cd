// The scheduler's side of a hand-off.
#include <algorithm>
#include <span>

#include "absl/log/check.h"
#include "worker/scheduler/scheduler.h"

namespace baton {

const Hold& Scheduler::Pin(std::span<const BlockHash> hashes) { return HoldCached(hashes); }

const Hold& Scheduler::Reserve(std::span<const BlockHash> hashes) {
  Hold& hold = HoldCached(hashes);
  const int num_lacking = static_cast<int>(hashes.size()) - hold.num_filled;
  const int num_empty = std::min(num_lacking, NumSpareBlocks());
  for (const BlockHash& hash : hashes.subspan(hold.num_filled, num_empty)) {
    hold.blocks.push_back(cache_.Allocate());
    hold.hashes.push_back(hash);
  }
  return hold;
}

Hold& Scheduler::HoldCached(std::span<const BlockHash> hashes) {
  const int num_cached = cache_.Match(hashes, NumSpareBlocks()).num_blocks;
  const std::span<const BlockHash> run = hashes.first(num_cached);
  const HoldId id = next_hold_id_++;
  return holds_[id] = {.id = id,
                       .blocks = cache_.Acquire(run),
                       .hashes = {run.begin(), run.end()},
                       .num_filled = num_cached};
}

// What is left after a block for each running sequence, and those of the next to be admitted.
int Scheduler::NumSpareBlocks() const {
  const int needed = waiting_.empty() ? num_running() : BlocksToAdmit(waiting_.begin()->second);
  return std::max(0, cache_.num_free() - needed);
}

void Scheduler::Fill(HoldId id, int num_filled) {
  Hold& hold = holds_.at(id);
  CHECK_GE(num_filled, hold.num_filled);
  CHECK_LE(num_filled, std::ssize(hold.blocks));
  for (int& index = hold.num_filled; index < num_filled; ++index) {
    cache_.Publish(hold.blocks[index], hold.hashes[index]);
  }
  cache_.Release(std::span(hold.blocks).subspan(num_filled));
  hold.blocks.resize(num_filled);
  hold.hashes.resize(num_filled);
}

void Scheduler::Release(HoldId id) {
  cache_.Release(holds_.at(id).blocks);
  holds_.erase(id);
}

StepNumber Scheduler::LastStepOn(std::span<const BlockId> blocks) const {
  StepNumber last = 0;
  for (const BlockId block : blocks) last = std::max(last, cache_.LastStepOn(block));
  return last;
}

}  // namespace baton
