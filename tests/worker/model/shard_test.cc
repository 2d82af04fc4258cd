#include "worker/model/shard.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace baton {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Ge;
using ::testing::HasSubstr;

ModelSpec Model(int num_heads, int num_kv_heads, int intermediate_size, int vocab_size) {
  return {.vocab_size = vocab_size,
          .intermediate_size = intermediate_size,
          .num_heads = num_heads,
          .num_kv_heads = num_kv_heads};
}

const ModelSpec kLlama8B = Model(32, 8, 14336, 128256);
const ModelSpec kSmolLm2 = Model(9, 3, 1536, 49152);
const ModelSpec kGpt2 = Model(12, 12, 3072, 50257);
const ModelSpec kQwen7B = Model(28, 4, 18944, 152064);
const ModelSpec kToy = Model(2, 1, 192, 512);

std::vector<Shard> Plan(const ModelSpec& spec, int size) {
  std::vector<Shard> shards(size);
  for (int rank = 0; rank < size; ++rank) shards[rank] = PlanShard(spec, rank, size).value();
  return shards;
}

std::vector<int> Counts(const ModelSpec& spec, int size, Range Shard::* range) {
  std::vector<int> counts;
  for (const Shard& shard : Plan(spec, size)) counts.push_back((shard.*range).count);
  return counts;
}

// How many of the shards hold each of `total` things.
std::vector<int> Holders(const std::vector<Shard>& shards, Range Shard::* range, int total) {
  std::vector<int> holders(total);
  for (const Shard& shard : shards) {
    EXPECT_GT((shard.*range).count, 0);
    for (int i = (shard.*range).first; i < (shard.*range).end(); ++i) ++holders.at(i);
  }
  return holders;
}

bool AreAllOne(const std::vector<int>& counts) {
  return std::ranges::all_of(counts, [](int count) { return count == 1; });
}

void ExpectSoundPlan(const ModelSpec& spec, int size) {
  SCOPED_TRACE(absl::StrCat(spec.num_heads, "/", spec.num_kv_heads, " heads at size ", size));
  std::vector<Shard> shards = Plan(spec, size);
  for (const Shard& shard : shards) {
    // The kernels' idea of which KV head a query head reads must be the model's.
    const ModelSpec local = LocalSpec(spec, shard);
    ASSERT_EQ(local.num_heads % local.num_kv_heads, 0);
    for (int head = 0; head < local.num_heads; ++head) {
      EXPECT_EQ(shard.kv_heads.first + head / (local.num_heads / local.num_kv_heads),
                (shard.query_heads.first + head) / (spec.num_heads / spec.num_kv_heads));
    }
    EXPECT_LE(shard.kv_heads.count, shards[0].kv_heads.count);
    EXPECT_EQ(shard.feed_forward.first % 8, 0);
    EXPECT_EQ(shard.vocabulary.first, shard.rank * shard.vocabulary_stride);
    EXPECT_TRUE(!shard.repeats_heads || (size > spec.num_heads && shard.rank > 0));
  }
  EXPECT_TRUE(AreAllOne(Holders(shards, &Shard::feed_forward, spec.intermediate_size)));
  EXPECT_TRUE(AreAllOne(Holders(shards, &Shard::vocabulary, spec.vocab_size)));
  const std::vector<int> kv_holders = Holders(shards, &Shard::kv_heads, spec.num_kv_heads);
  EXPECT_THAT(kv_holders, Each(Ge(1)));
  EXPECT_EQ(AreAllOne(kv_holders), size <= spec.num_kv_heads);
  std::erase_if(shards, [](const Shard& shard) { return shard.repeats_heads; });
  EXPECT_THAT(Holders(shards, &Shard::query_heads, spec.num_heads), Each(1));
}

TEST(ShardTest, EverySizeCoversTheModelExactlyOnce) {
  for (const ModelSpec& spec : {kLlama8B, kSmolLm2, kGpt2, kQwen7B, kToy, Model(1, 1, 100, 37),
                                Model(3, 3, 200, 1001), Model(64, 8, 28672, 32000)}) {
    for (int size = 1; size <= std::max(spec.num_heads, 4); ++size) ExpectSoundPlan(spec, size);
  }
}

TEST(ShardTest, KvHeadsAreDividedThenReplicated) {
  EXPECT_THAT(Counts(kSmolLm2, 2, &Shard::kv_heads), ElementsAre(2, 1));
  EXPECT_THAT(Counts(kSmolLm2, 2, &Shard::query_heads), ElementsAre(6, 3));
  EXPECT_THAT(Counts(kSmolLm2, 4, &Shard::kv_heads), ElementsAre(1, 1, 1, 1));
  EXPECT_THAT(Counts(kSmolLm2, 4, &Shard::query_heads), ElementsAre(2, 1, 3, 3));
  EXPECT_THAT(Counts(kQwen7B, 8, &Shard::query_heads), ElementsAre(4, 3, 4, 3, 4, 3, 4, 3));
}

TEST(ShardTest, TheFeedForwardIsCutAsCoarselyAsBalanceAllows) {
  EXPECT_THAT(Counts(kLlama8B, 3, &Shard::feed_forward), ElementsAre(19 * 256, 19 * 256, 18 * 256));
  EXPECT_THAT(Counts(kSmolLm2, 3, &Shard::feed_forward), Each(2 * 256));
  EXPECT_THAT(Counts(kSmolLm2, 4, &Shard::feed_forward), Each(3 * 128));
  EXPECT_THAT(Counts(kToy, 4, &Shard::feed_forward), Each(48));
  // Qwen2-72B has 231 groups of 128, and neither rank gets half of one.
  EXPECT_THAT(Counts(Model(64, 8, 29568, 152064), 2, &Shard::feed_forward),
              ElementsAre(116 * 128, 115 * 128));
}

TEST(ShardTest, EachExpertIsOnOneDeviceOrOneCpu) {
  ModelSpec spec = Model(16, 1, 0, 512);
  spec.mixture.rule.num_experts = 10;
  for (int size = 1; size <= 10; ++size) {
    for (int num_on_host = 0; num_on_host <= 10; ++num_on_host) {
      int next = 0;
      int found_on_host = 0;
      for (const Shard& whole : Plan(spec, size)) {
        const Shard shard = WithHostExperts(whole, num_on_host);
        EXPECT_EQ(shard.experts.first, next);
        EXPECT_EQ(shard.host_experts.first, shard.experts.end());
        next = shard.host_experts.end();
        found_on_host += shard.host_experts.count;
      }
      EXPECT_EQ(next, 10);
      EXPECT_EQ(found_on_host, num_on_host);
    }
  }
  EXPECT_THAT(PlanShard(spec, 0, 11).status().message(), HasSubstr("only 10 experts"));
}

TEST(ShardTest, RefusesASizeAndNamesThoseThatWork) {
  const auto refusal = [](const ModelSpec& spec, int size) {
    return std::string(PlanShard(spec, 0, size).status().message());
  };
  EXPECT_EQ(refusal(kSmolLm2, 10),
            "--tensor-parallel-size 10 cannot work: the model has only 9 attention heads; the "
            "sizes that can are 1 to 9");
  EXPECT_THAT(refusal(kSmolLm2, 0), HasSubstr("at least one rank"));
  EXPECT_THAT(refusal(Model(128, 8, 53248, 128256), 128), HasSubstr("are 1 to 64"));
  EXPECT_THAT(refusal(Model(4, 4, 16, 512), 3),
              HasSubstr("16 wide; the sizes that can are 1 to 2"));
  // Equal parts of two tokens leave nothing for a fourth rank.
  EXPECT_THAT(refusal(Model(8, 8, 512, 5), 4), HasSubstr("the sizes that can are 1 to 3, 5"));
}

}  // namespace
}  // namespace baton
