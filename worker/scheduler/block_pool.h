// The KV cache's blocks: who holds them, and which prefixes they still contain.
//
// A block that nobody holds is free. A free block stays findable by its hash until it is allocated
// again, so the prefix cache costs no memory of its own. Not thread-safe.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "proto/block_hash.h"

namespace baton {

using BlockId = int32_t;

class BlockPool {
 public:
  explicit BlockPool(int num_blocks);

  int num_blocks() const { return static_cast<int>(blocks_.size()) - 1; }
  int num_free() const { return num_free_; }
  bool IsFree(BlockId id) const { return blocks_[id].ref_count == 0; }
  const std::optional<BlockHash>& HashOf(BlockId id) const { return blocks_[id].hash; }
  // The block that Allocate would return.
  BlockId next_free() const { return blocks_[sentinel()].next; }

  // Holds a free block, of which there must be one: one that caches nothing if possible, and
  // otherwise the one released longest ago.
  BlockId Allocate();
  // Holds a block that Find returned.
  void Acquire(BlockId id);
  // Drops one hold on each block of a sequence. Its tail will be evicted before its head, without
  // which the tail is of no use.
  void Release(std::span<const BlockId> block_table);

  // Makes a held block findable. Several held blocks may have one hash, so that it stays findable
  // while any of them is held; a free block is the only one with its hash.
  void Publish(BlockId id, const BlockHash& hash);
  std::optional<BlockId> Find(const BlockHash& hash) const;

  // Aborts unless the pool is consistent and block i has ref_counts[i] holders.
  void CheckInvariants(std::span<const int> ref_counts) const;

 private:
  struct Block {
    int ref_count = 0;
    std::optional<BlockHash> hash;
    // Neighbours in the ring of free blocks, which is in order of eviction.
    BlockId previous = 0;
    BlockId next = 0;
  };

  // The extra element of blocks_, at which the ring starts and ends.
  BlockId sentinel() const { return num_blocks(); }
  void LinkAfter(BlockId previous, BlockId id);
  void Unlink(BlockId id);
  void Unpublish(BlockId id);

  std::vector<Block> blocks_;
  absl::flat_hash_map<BlockHash, absl::InlinedVector<BlockId, 1>> by_hash_;
  int num_free_ = 0;
};

}  // namespace baton
