#include "router/dispatch/placement.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <climits>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "baton/v1/worker.pb.h"

namespace baton {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::Ge;
using ::testing::HasSubstr;
using ::testing::Le;
using ::testing::Optional;

constexpr int kPrompt = 1000;

std::vector<WorkerView> Idle(int count) {
  return std::vector<WorkerView>(count, {.window = 100, .kv_tokens = 1'000'000});
}

std::vector<std::optional<size_t>> PlaceMany(Placer placer, const std::vector<WorkerView>& workers,
                                             int count) {
  std::vector<std::optional<size_t>> chosen(count);
  for (std::optional<size_t>& worker : chosen) worker = placer.Place(workers, kPrompt);
  return chosen;
}

TEST(RoutingPolicyTest, IsParsedFromItsName) {
  for (const std::string_view name : {"round-robin", "least-load", "cache-aware"}) {
    EXPECT_EQ(RoutingPolicyName(ParseRoutingPolicy(name).value()), name);
  }
  EXPECT_THAT(ParseRoutingPolicy("random").status().message(), HasSubstr("\"random\""));
}

class EveryPolicyTest : public testing::TestWithParam<RoutingPolicy> {
 protected:
  Placer placer_{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, EveryPolicyTest,
                         testing::Values(RoutingPolicy::kRoundRobin, RoutingPolicy::kLeastLoad,
                                         RoutingPolicy::kCacheAware));

TEST_P(EveryPolicyTest, SkipsWorkersThatCannotTakeARequest) {
  std::vector<WorkerView> workers = Idle(4);
  workers[0].draining = true;
  workers[1].eligible = false;
  workers[2].num_own = 100;
  workers[3].num_own = 99;
  EXPECT_EQ(placer_.Place(workers, kPrompt), 3);
  workers[3].num_own = 100;
  EXPECT_EQ(placer_.Place(workers, kPrompt), std::nullopt);
  EXPECT_EQ(placer_.Place({}, kPrompt), std::nullopt);
}

TEST_P(EveryPolicyTest, UsesADecodeWorkerOnlyAsALastResort) {
  std::vector<WorkerView> workers = Idle(2);
  workers[0].role = v1::ROLE_DECODE;
  workers[0].cached = {kPrompt, kPrompt};
  workers[1].role = v1::ROLE_PREFILL;
  workers[1].num_own = 99;
  EXPECT_EQ(placer_.Place(workers, kPrompt), 1);
  workers[1].num_own = 100;
  EXPECT_EQ(placer_.Place(workers, kPrompt), 0);
}

TEST_P(EveryPolicyTest, EqualWorkersTakeTurns) {
  EXPECT_THAT(PlaceMany(placer_, Idle(3), 4), ElementsAre(0, 1, 2, 0));
}

TEST_P(EveryPolicyTest, AnyNumbersFromAWorkerLeaveItUsable) {
  for (const int small : {INT_MIN, 0, INT_MAX}) {
    for (const int64_t large : {INT64_MIN, int64_t{0}, INT64_MAX}) {
      const std::vector<WorkerView> workers = {{.num_foreign = small,
                                                .window = 1,
                                                .prefill_tokens = large,
                                                .kv_tokens = small,
                                                .used_kv_tokens = large,
                                                .cached = {small, small}}};
      EXPECT_EQ(placer_.Place(workers, kPrompt), 0);
      EXPECT_EQ(placer_.Place(workers, 0), 0);
    }
  }
}

TEST(LeastLoadTest, WeighsAllRoutersSequencesBySize) {
  std::vector<WorkerView> workers = Idle(2);
  workers[0].num_foreign = 10;
  workers[1].window = 400;
  workers[1].num_own = 30;
  Placer placer(RoutingPolicy::kLeastLoad);
  EXPECT_EQ(placer.Place(workers, kPrompt), 1);

  // Waiting for the full worker beats joining the longer line.
  workers[0].num_foreign = 200;
  workers[1].num_own = 400;
  EXPECT_EQ(placer.Place(workers, kPrompt), std::nullopt);
}

TEST(CacheAwareTest, FollowsThePrefixUntilLoadOutweighsIt) {
  struct Case {
    std::string_view name;
    std::function<void(WorkerView&)> change;
    size_t chosen;
  };
  const std::vector<Case> cases = {
      {"idle", [](WorkerView&) {}, 1},
      {"only expected", [](WorkerView& w) { w.cached.stored_tokens = 0; }, 1},
      {"a few sequences", [](WorkerView& w) { w.num_own = 3; }, 1},
      {"many sequences", [](WorkerView& w) { w.num_own = 20; }, 0},
      {"many foreign sequences", [](WorkerView& w) { w.num_foreign = 20; }, 0},
      {"a prompt queued", [](WorkerView& w) { w.prefill_tokens = kPrompt; }, 1},
      {"a long queue", [](WorkerView& w) { w.prefill_tokens = 50'000; }, 0},
      {"half the KV in use", [](WorkerView& w) { w.used_kv_tokens = w.kv_tokens / 2; }, 1},
      {"all the KV in use", [](WorkerView& w) { w.used_kv_tokens = w.kv_tokens; }, 0},
  };
  for (const Case& test : cases) {
    std::vector<WorkerView> workers = Idle(2);
    workers[1].cached = {800, 800};
    test.change(workers[1]);
    EXPECT_EQ(Placer().Place(workers, kPrompt), test.chosen) << test.name;
  }
}

TEST(CacheAwareTest, AFewSharedTokensDoNotDrawEveryPrompt) {
  std::vector<WorkerView> workers = Idle(3);
  workers[0].cached = {16, 16};
  EXPECT_THAT(PlaceMany(Placer(), workers, 3), ElementsAre(0, 1, 2));
}

TEST(CacheAwareTest, OneSystemPromptMakesNoHotSpot) {
  for (const int shared : {100, 2000, 100'000}) {
    std::vector<WorkerView> workers = Idle(8);
    std::vector<int> counts(workers.size());
    Placer placer;
    for (int i = 0; i < 80; ++i) {
      const size_t chosen = placer.Place(workers, shared + 20).value_or(workers.size());
      ++counts.at(chosen);
      ++workers[chosen].num_own;
      workers[chosen].cached = {shared, shared};
    }
    EXPECT_THAT(counts, Each(AllOf(Ge(9), Le(11)))) << shared;
  }
}

TEST(ChooseDestinationTest, TakesTheEmptiestWithRoomAndPrefillWorkersLast) {
  std::vector<WorkerView> workers = Idle(7);
  workers[0].draining = true;
  workers[1].eligible = false;
  workers[2].used_kv_tokens = workers[2].kv_tokens - kPrompt + 1;
  workers[3].num_own = 100;
  workers[4].role = v1::ROLE_PREFILL;
  workers[5].num_own = 50;
  workers[6].num_own = 40;
  for (const size_t expected : {6, 5, 4}) {
    EXPECT_EQ(ChooseDestination(workers, kPrompt), expected);
    workers[expected].eligible = false;
  }
  EXPECT_EQ(ChooseDestination(workers, kPrompt), std::nullopt);
}

class ChooseFetchTest : public testing::Test {
 protected:
  ChooseFetchTest() {
    for (size_t i = 0; i < workers_.size(); ++i) {
      hellos_[i].set_transfer_address("address");
      hellos_[i].set_block_size(16);
      hellos_[i].set_block_bytes(16'000);
      workers_[i].hello = &hellos_[i];
    }
    workers_[0].cached = {160, 160};
    workers_[1].cached = {800, 3200};
    workers_[2].cached = {1600, 1600};
  }

  std::vector<v1::Hello> hellos_{3};
  std::vector<WorkerView> workers_ = Idle(3);
};

TEST_F(ChooseFetchTest, AsksThePeerThatHasStoredTheMost) {
  workers_[2].draining = true;
  EXPECT_THAT(ChooseFetch(workers_, 0), Optional(FieldsAre(2, 1600)));
  workers_[1].cached = workers_[2].cached;
  workers_[1].num_own = 1;
  EXPECT_THAT(ChooseFetch(workers_, 0), Optional(FieldsAre(2, 1600)));
}

TEST_F(ChooseFetchTest, NeedsEnoughBeyondWhatTheWorkerWillHave) {
  EXPECT_TRUE(ChooseFetch(workers_, 0, {.min_tokens = 1440}).has_value());
  EXPECT_FALSE(ChooseFetch(workers_, 0, {.min_tokens = 1441}).has_value());
  EXPECT_FALSE(ChooseFetch(workers_, 1).has_value());
  EXPECT_FALSE(ChooseFetch(workers_, 2, {.min_tokens = 0}).has_value());
}

TEST_F(ChooseFetchTest, PassesOverAnIncompatiblePeer) {
  const std::vector<std::function<void(v1::Hello&)>> changes = {
      [](v1::Hello& hello) { hello.mutable_kv_identity()->set_model("other"); },
      [](v1::Hello& hello) { hello.mutable_kv_identity()->set_dtype("other"); },
      [](v1::Hello& hello) { hello.mutable_kv_identity()->set_layout("other"); },
      [](v1::Hello& hello) { hello.set_block_size(32); },
      [](v1::Hello& hello) { hello.clear_transfer_address(); },
  };
  for (const auto& change : changes) {
    hellos_[2] = hellos_[0];
    change(hellos_[2]);
    EXPECT_THAT(ChooseFetch(workers_, 0), Optional(FieldsAre(1, 800)));
  }
  hellos_[0].clear_transfer_address();
  EXPECT_FALSE(ChooseFetch(workers_, 0).has_value());
}

TEST_F(ChooseFetchTest, RecomputesWhenThatIsFaster) {
  // Computing the 1,440 tokens takes 144 ms. They are 1.44 MB.
  FetchCosts costs{.transfer_bytes_per_second = 20e6, .prefill_tokens_per_second = 10'000};
  EXPECT_TRUE(ChooseFetch(workers_, 0, costs).has_value());
  costs.setup_seconds = 0.1;
  EXPECT_FALSE(ChooseFetch(workers_, 0, costs).has_value());
  costs.setup_seconds = 0;
  costs.transfer_bytes_per_second = 9e6;
  EXPECT_FALSE(ChooseFetch(workers_, 0, costs).has_value());
}

}  // namespace
}  // namespace baton
