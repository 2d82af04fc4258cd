#include "router/dispatch/prefix_index.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "proto/block_hash.h"

namespace baton {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;
using Tokens = std::vector<int32_t>;

HashScheme Scheme(std::string dtype = "bfloat16", int block_size = 2) {
  return {.model = "model", .dtype = std::move(dtype), .block_size = block_size};
}

v1::CacheEvent Event(bool stored, std::span<const BlockHash> hashes) {
  v1::CacheEvent event;
  event.set_stored(stored);
  for (const BlockHash& hash : hashes) {
    event.mutable_hashes()->append(hash.bytes.begin(), hash.bytes.end());
  }
  return event;
}

TEST(HashedPromptTest, ChainsWholeBlocksAndExtendsThem) {
  const BlockHash first = ChainHash(RootHash("model", "bfloat16", "salt"), Tokens{1, 2});
  HashedPrompt prompt(Tokens{1, 2, 3}, "salt");
  EXPECT_THAT(prompt.Hashes(Scheme()), ElementsAre(first));
  prompt.Append(Tokens{4, 5});
  EXPECT_THAT(prompt.Hashes(Scheme()), ElementsAre(first, ChainHash(first, Tokens{3, 4})));
  EXPECT_THAT(prompt.Hashes(Scheme("float32", 3)),
              ElementsAre(ChainHash(RootHash("model", "float32", "salt"), Tokens{1, 2, 3})));
  EXPECT_THAT(prompt.Hashes(Scheme("float32", 0)), IsEmpty());
  EXPECT_THAT(prompt.Hashes(Scheme("float32", -1)), IsEmpty());
}

class PrefixIndexTest : public testing::Test {
 protected:
  void Store(WorkerId id, const Tokens& tokens, const HashScheme& scheme = Scheme()) {
    HashedPrompt prompt(tokens, "");
    ASSERT_TRUE(index_.Apply(id, Event(true, prompt.Hashes(scheme))).ok());
  }

  void Expect(uint64_t key, WorkerId id, const Tokens& tokens) {
    HashedPrompt prompt(tokens, "");
    index_.Expect(key, id, prompt);
  }

  // Stored and expected tokens.
  std::pair<int, int> Match(WorkerId id, const Tokens& tokens, std::string salt = "") {
    HashedPrompt prompt(tokens, std::move(salt));
    const CachedPrefix prefix = index_.Match(prompt, std::vector{id}).at(0);
    return {prefix.stored_tokens, prefix.expected_tokens};
  }

  PrefixIndex index_;
};

TEST_F(PrefixIndexTest, MatchesEachWorkerUnderItsOwnSchemeAndTheSalt) {
  const Tokens tokens = {1, 2, 3, 4, 5};
  index_.AddWorker(1, Scheme());
  index_.AddWorker(2, Scheme("float32", 3));
  index_.AddWorker(3, Scheme("float32", 0));
  Store(1, tokens);
  Store(2, tokens, Scheme("float32", 3));
  EXPECT_THAT(Match(1, tokens), Pair(4, 4));
  EXPECT_THAT(Match(2, tokens), Pair(3, 3));
  EXPECT_THAT(Match(3, tokens), Pair(0, 0));
  EXPECT_THAT(Match(1, tokens, "salt"), Pair(0, 0));
  EXPECT_THAT(Match(1, {}), Pair(0, 0));
}

TEST_F(PrefixIndexTest, AHoleAnywhereEndsALongPrefix) {
  const Tokens tokens(200, 7);
  HashedPrompt prompt(tokens, "");
  index_.AddWorker(1, Scheme());
  Store(1, tokens);
  EXPECT_THAT(Match(1, tokens), Pair(200, 200));
  for (int block = 99; block >= 0; --block) {
    Store(1, tokens);
    ASSERT_TRUE(index_.Apply(1, Event(false, prompt.Hashes(Scheme()).subspan(block, 1))).ok());
    EXPECT_THAT(Match(1, tokens), Pair(2 * block, 2 * block));
  }
}

TEST_F(PrefixIndexTest, RefusesATornEventWhole) {
  index_.AddWorker(1, Scheme());
  v1::CacheEvent event;
  event.set_stored(true);
  event.set_hashes(std::string(17, 'x'));
  const absl::Status status = index_.Apply(1, event);
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
  EXPECT_THAT(status.message(), HasSubstr("17 bytes"));
  EXPECT_EQ(index_.num_blocks(1), 0);
}

TEST_F(PrefixIndexTest, ExpectsPlacedPromptsUntilTheyAreSettled) {
  index_.AddWorker(1, Scheme());
  index_.AddWorker(2, Scheme());
  Store(1, {1, 2});
  Expect(10, 1, {1, 2, 3, 4, 5, 6, 7, 8});
  Expect(11, 1, {1, 2, 3, 4, 0, 0});
  const Tokens tokens = {1, 2, 3, 4, 5, 6, 9, 9};
  EXPECT_THAT(Match(1, tokens), Pair(2, 6));
  EXPECT_THAT(Match(2, tokens), Pair(0, 0));
  EXPECT_EQ(index_.num_blocks(1), 1);

  index_.Settle(10);
  index_.Settle(10);
  EXPECT_THAT(Match(1, tokens), Pair(2, 4));
  Expect(11, 2, {1, 2, 3, 4, 0, 0});
  EXPECT_THAT(Match(1, tokens), Pair(2, 2));
  EXPECT_THAT(Match(2, tokens), Pair(0, 4));
}

TEST_F(PrefixIndexTest, ANewWorkerInheritsNothingFromARemovedOne) {
  index_.AddWorker(1, Scheme());
  Store(1, {1, 2});
  Expect(10, 1, {1, 2, 3, 4});
  index_.RemoveWorker(1);
  index_.AddWorker(2, Scheme());
  EXPECT_THAT(Match(2, {1, 2, 3, 4}), Pair(0, 0));
  EXPECT_EQ(index_.num_blocks(2), 0);
  index_.Settle(10);
}

// The reference names a block by its whole prefix. Events repeat, and leave holes in prefixes.
TEST_F(PrefixIndexTest, AgreesWithASetOfPrefixesPerWorker) {
  constexpr int kNumWorkers = 100;
  constexpr int kNumBlocks = 4;
  std::vector<WorkerId> ids;
  for (int id = 0; id < kNumWorkers; ++id) {
    ids.push_back(id);
    index_.AddWorker(id, Scheme("bfloat16", 1));
  }
  std::map<WorkerId, std::set<Tokens>> reference;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int round = 0; round < 5000; ++round) {
    Tokens tokens(kNumBlocks);
    std::ranges::generate(tokens, [&] { return random() % 4 == 0 ? 1 : 0; });
    const auto prefix = [&](int length) { return Tokens(tokens.begin(), tokens.begin() + length); };
    HashedPrompt prompt(tokens, "");

    const std::vector<CachedPrefix> matches = index_.Match(prompt, ids);
    for (const WorkerId id : ids) {
      int length = 0;
      while (length < kNumBlocks && reference[id].contains(prefix(length + 1))) ++length;
      ASSERT_EQ(matches[id].stored_tokens, length) << "round " << round << ", worker " << id;
      ASSERT_EQ(index_.num_blocks(id), std::ssize(reference[id]));
    }

    const WorkerId id = random() % kNumWorkers;
    if (random() % 20 == 0) {
      index_.RemoveWorker(id);
      index_.AddWorker(id, Scheme("bfloat16", 1));
      reference[id].clear();
    }
    for (int block = 0; block < kNumBlocks; ++block) {
      const bool stored = random() % 4 != 0;
      const auto hashes = prompt.Hashes(Scheme("bfloat16", 1)).subspan(block, 1);
      ASSERT_TRUE(index_.Apply(id, Event(stored, hashes)).ok());
      reference[id].erase(prefix(block + 1));
      if (stored) reference[id].insert(prefix(block + 1));
    }
  }
}

}  // namespace
}  // namespace baton
