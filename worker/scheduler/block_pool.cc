#include "worker/scheduler/block_pool.h"

#include <algorithm>

#include "absl/log/check.h"

namespace baton {

BlockPool::BlockPool(int num_blocks) : blocks_(num_blocks + 1) {
  blocks_[sentinel()].previous = sentinel();
  blocks_[sentinel()].next = sentinel();
  for (BlockId id = 0; id < num_blocks; ++id) LinkAfter(blocks_[sentinel()].previous, id);
}

BlockId BlockPool::Allocate() {
  CHECK_GT(num_free_, 0);
  const BlockId id = next_free();
  Unpublish(id);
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
    if (block.hash && by_hash_.at(*block.hash).size() > 1) Unpublish(*id);
    LinkAfter(block.hash ? blocks_[sentinel()].previous : sentinel(), *id);
  }
}

void BlockPool::Publish(BlockId id, const BlockHash& hash) {
  CHECK(!IsFree(id) && !blocks_[id].hash);
  if (const std::optional<BlockId> twin = Find(hash); twin && IsFree(*twin)) {
    Unpublish(*twin);
    Unlink(*twin);
    LinkAfter(sentinel(), *twin);
  }
  by_hash_[hash].push_back(id);
  blocks_[id].hash = hash;
}

void BlockPool::Unpublish(BlockId id) {
  std::optional<BlockHash>& hash = blocks_[id].hash;
  if (!hash) return;
  const auto entry = by_hash_.find(*hash);
  entry->second.erase(std::ranges::find(entry->second, id));
  if (entry->second.empty()) by_hash_.erase(entry);
  hash.reset();
}

std::optional<BlockId> BlockPool::Find(const BlockHash& hash) const {
  const auto found = by_hash_.find(hash);
  if (found == by_hash_.end()) return std::nullopt;
  return found->second.front();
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
  }
  CHECK_EQ(num_unheld, num_free_);
  for (const auto& [hash, twins] : by_hash_) {
    for (const BlockId id : twins) {
      CHECK(blocks_[id].hash == hash);
      CHECK(!IsFree(id) || twins.size() == 1);
    }
    num_hashed -= twins.size();
  }
  CHECK_EQ(num_hashed, 0U);

  int num_linked = 0;
  for (BlockId id = blocks_[sentinel()].next; id != sentinel(); id = blocks_[id].next) {
    CHECK(IsFree(id));
    CHECK_EQ(blocks_[blocks_[id].next].previous, id);
    ++num_linked;
  }
  CHECK_EQ(num_linked, num_free_);
}

}  // namespace baton
