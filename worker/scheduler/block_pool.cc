#include "worker/scheduler/block_pool.h"

#include "absl/log/check.h"

namespace baton {

BlockPool::BlockPool(int num_blocks) : blocks_(num_blocks + 1) {
  blocks_[sentinel()].previous = sentinel();
  blocks_[sentinel()].next = sentinel();
  for (BlockId id = 0; id < num_blocks; ++id) LinkAfter(blocks_[sentinel()].previous, id);
}

BlockId BlockPool::Allocate() {
  CHECK_GT(num_free_, 0);
  const BlockId id = blocks_[sentinel()].next;
  Block& block = blocks_[id];
  if (block.hash) by_hash_.erase(*block.hash);
  block.hash.reset();
  Acquire(id);
  return id;
}

void BlockPool::Acquire(BlockId id) {
  if (IsFree(id)) Unlink(id);
  ++blocks_[id].ref_count;
}

void BlockPool::Release(std::span<const BlockId> block_table) {
  for (auto id = block_table.rbegin(); id != block_table.rend(); ++id) {
    Block& block = blocks_[*id];
    CHECK_GT(block.ref_count, 0);
    if (--block.ref_count > 0) continue;
    LinkAfter(block.hash ? blocks_[sentinel()].previous : sentinel(), *id);
  }
}

void BlockPool::Publish(BlockId id, const BlockHash& hash) {
  CHECK(!IsFree(id) && !blocks_[id].hash);
  if (by_hash_.try_emplace(hash, id).second) blocks_[id].hash = hash;
}

std::optional<BlockId> BlockPool::Find(const BlockHash& hash) const {
  const auto found = by_hash_.find(hash);
  if (found == by_hash_.end()) return std::nullopt;
  return found->second;
}

void BlockPool::LinkAfter(BlockId previous, BlockId id) {
  const BlockId next = blocks_[previous].next;
  blocks_[id].previous = previous;
  blocks_[id].next = next;
  blocks_[previous].next = id;
  blocks_[next].previous = id;
  ++num_free_;
}

void BlockPool::Unlink(BlockId id) {
  const Block& block = blocks_[id];
  blocks_[block.previous].next = block.next;
  blocks_[block.next].previous = block.previous;
  --num_free_;
}

void BlockPool::CheckInvariants(std::span<const int> ref_counts) const {
  int num_unheld = 0;
  size_t num_hashed = 0;
  for (BlockId id = 0; id < num_blocks(); ++id) {
    const Block& block = blocks_[id];
    CHECK_EQ(block.ref_count, ref_counts[id]) << "block " << id;
    num_unheld += IsFree(id);
    num_hashed += block.hash.has_value();
    if (block.hash) CHECK(Find(*block.hash) == id);
  }
  CHECK_EQ(num_unheld, num_free_);
  CHECK_EQ(num_hashed, by_hash_.size());

  int num_linked = 0;
  for (BlockId id = blocks_[sentinel()].next; id != sentinel(); id = blocks_[id].next) {
    CHECK(IsFree(id));
    CHECK_EQ(blocks_[blocks_[id].next].previous, id);
    ++num_linked;
  }
  CHECK_EQ(num_linked, num_free_);
}

}  // namespace baton
