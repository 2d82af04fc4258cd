#include "worker/scheduler/block_pool.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace baton {
namespace {

BlockHash Hash(uint8_t name) { return {{name}}; }

// Allocates a block for each name, and publishes it under that name.
std::vector<BlockId> AllocatePublished(BlockPool& pool, const std::vector<uint8_t>& names) {
  std::vector<BlockId> table;
  for (const uint8_t name : names) {
    table.push_back(pool.Allocate());
    pool.Publish(table.back(), Hash(name));
  }
  return table;
}

TEST(BlockPoolTest, EvictsEmptyBlocksThenTheOldestSequenceFromItsTail) {
  BlockPool pool(5);
  const std::vector<BlockId> older = AllocatePublished(pool, {1, 2});
  const std::vector<BlockId> newer = AllocatePublished(pool, {3, 4});
  const std::vector<BlockId> empty = {pool.Allocate()};
  pool.Release(older);
  pool.Release(newer);
  pool.Release(empty);

  EXPECT_EQ(pool.Allocate(), empty[0]);
  EXPECT_EQ(pool.Allocate(), older[1]);
  EXPECT_EQ(pool.Find(Hash(2)), std::nullopt);
  EXPECT_EQ(pool.Find(Hash(1)), older[0]);
  EXPECT_EQ(pool.Allocate(), older[0]);
  EXPECT_EQ(pool.Allocate(), newer[1]);
}

TEST(BlockPoolTest, AHitRenewsABlock) {
  BlockPool pool(2);
  const std::vector<BlockId> first = AllocatePublished(pool, {1});
  const std::vector<BlockId> second = AllocatePublished(pool, {2});
  pool.Release(first);
  pool.Release(second);
  pool.Acquire(first[0]);
  pool.Release(first);
  EXPECT_EQ(pool.Allocate(), second[0]);
}

TEST(BlockPoolTest, ABlockIsFreeOnlyAfterItsLastHolder) {
  BlockPool pool(1);
  const std::vector<BlockId> table = AllocatePublished(pool, {1});
  pool.Acquire(table[0]);
  pool.Release(table);
  EXPECT_EQ(pool.num_free(), 0);
  pool.Release(table);
  EXPECT_EQ(pool.num_free(), 1);
  pool.CheckInvariants(std::vector{0});
}

TEST(BlockPoolTest, ReusingADuplicateLeavesTheOriginalCached) {
  BlockPool pool(2);
  const std::vector<BlockId> table = AllocatePublished(pool, {1, 1});
  pool.Release(table);
  EXPECT_EQ(pool.Allocate(), table[1]);
  EXPECT_EQ(pool.Find(Hash(1)), table[0]);
}

}  // namespace
}  // namespace baton
