#include "worker/scheduler/scheduler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace baton {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::FieldsAre;
using ::testing::IsEmpty;

constexpr int32_t kToken = 7;
constexpr int32_t kStopToken = 9;

// A prompt that counts up from `first_token`.
SequenceRequest Request(int first_token, int prompt_length, int max_tokens,
                        std::string_view salt = "") {
  SequenceRequest request = {.tokens = std::vector<int32_t>(prompt_length),
                             .num_prompt_tokens = prompt_length,
                             .max_length = prompt_length + max_tokens,
                             .stop_tokens = {kStopToken},
                             .root_hash = RootHash("model", "float32", salt)};
  std::iota(request.tokens.begin(), request.tokens.end(), first_token);
  return request;
}

SequenceRequest Urgent(SequenceRequest request) {
  request.priority = -1;
  return request;
}

std::vector<BlockHash> HashesOf(const SequenceRequest& request) {
  std::vector<BlockHash> hashes;
  ExtendBlockHashes(request.root_hash, request.tokens, hashes);
  return hashes;
}

struct Share {
  SequenceId id;
  int start;
  int num_tokens;
};

// A scheduler whose invariants are checked after every step.
class Stepper : public Scheduler {
 public:
  explicit Stepper(int num_blocks, int max_num_seqs = 8, int budget = 256, bool caching = true,
                   int num_host_blocks = 0)
      : Scheduler({num_blocks, max_num_seqs, budget, caching, num_host_blocks}) {}

  std::vector<Share> Launch() {
    const StepPlan* plan = Plan();
    CheckInvariants();
    if (plan == nullptr) return {};
    num_samples_.push_back(plan->num_samples);
    std::vector<Share> shares;
    shares.reserve(plan->entries.size());
    for (const StepEntry& entry : plan->entries) {
      shares.push_back({entry.sequence->id, entry.start, entry.num_tokens});
    }
    return shares;
  }

  std::vector<TokenOutput> Land(int32_t token = kToken) {
    std::vector<TokenOutput> outputs = Commit(std::vector<int32_t>(num_samples_.front(), token));
    num_samples_.pop_front();
    CheckInvariants();
    return outputs;
  }

  std::vector<Share> Step() {
    std::vector<Share> shares = Launch();
    if (!shares.empty()) Land();
    return shares;
  }

  void Drain() {
    while (!Step().empty()) continue;
  }

 private:
  std::deque<int> num_samples_;
};

TEST(SchedulerTest, SpendsOneBudgetOnDecodesThenPrompts) {
  Stepper scheduler(/*num_blocks=*/32, /*max_num_seqs=*/8, /*budget=*/20);
  scheduler.Submit(Request(100, 5, 9));
  scheduler.Submit(Request(200, 40, 9));
  scheduler.Submit(Request(300, 3, 9));
  EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(0, 0, 5), FieldsAre(1, 0, 15)));
  EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(0, 5, 1), FieldsAre(1, 15, 19)));
  EXPECT_THAT(scheduler.Step(),
              ElementsAre(FieldsAre(0, 6, 1), FieldsAre(1, 34, 6), FieldsAre(2, 0, 3)));
}

TEST(SchedulerTest, PlansAheadButNotPastMaxTokens) {
  Stepper scheduler(/*num_blocks=*/4);
  scheduler.Submit(Request(100, 16, 2));
  EXPECT_THAT(scheduler.Launch(), ElementsAre(FieldsAre(0, 0, 16)));
  EXPECT_THAT(scheduler.Launch(), ElementsAre(FieldsAre(0, 16, 1)));
  EXPECT_THAT(scheduler.Land(), ElementsAre(FieldsAre(0, 0, Finish::kNone, false)));
  EXPECT_THAT(scheduler.Launch(), IsEmpty());
  EXPECT_THAT(scheduler.Land(), ElementsAre(FieldsAre(0, 0, Finish::kLength, false)));
  EXPECT_EQ(scheduler.num_used_blocks(), 0);
}

TEST(SchedulerTest, AStoppedSequenceKeepsItsBlocksAndRowUntilItsExtraStepCommits) {
  Stepper scheduler(/*num_blocks=*/8, /*max_num_seqs=*/1);
  scheduler.Submit(Request(100, 20, 10));
  scheduler.Submit(Request(200, 4, 10));
  scheduler.Launch();
  scheduler.Launch();
  EXPECT_THAT(scheduler.Land(kStopToken), ElementsAre(FieldsAre(0, 0, Finish::kStop, false)));
  EXPECT_EQ(scheduler.num_used_blocks(), 2);
  EXPECT_THAT(scheduler.Launch(), IsEmpty());

  EXPECT_THAT(scheduler.Land(), IsEmpty());
  EXPECT_EQ(scheduler.num_used_blocks(), 0);
  EXPECT_EQ(scheduler.counters().generation_tokens, 1);
  EXPECT_THAT(scheduler.Launch(), ElementsAre(FieldsAre(1, 0, 4)));
}

TEST(SchedulerTest, ChoicesSubmittedTogetherShareTheirPromptInTheSameStep) {
  Stepper scheduler(/*num_blocks=*/16);
  for (int choice = 0; choice < 3; ++choice) scheduler.Submit(Request(100, 40, 4));
  EXPECT_THAT(scheduler.Step(),
              ElementsAre(FieldsAre(0, 0, 40), FieldsAre(1, 32, 8), FieldsAre(2, 32, 8)));
  EXPECT_EQ(scheduler.num_used_blocks(), 2 + 3);
}

TEST(SchedulerTest, AWhollyCachedPromptComputesItsLastBlockAgain) {
  Stepper scheduler(/*num_blocks=*/16);
  scheduler.Submit(Request(100, 32, 1));
  scheduler.Drain();
  scheduler.Submit(Request(100, 32, 1));
  EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(1, 16, 16)));
}

TEST(SchedulerTest, TheNextTurnFindsTheOutputCached) {
  Stepper scheduler(/*num_blocks=*/16);
  scheduler.Submit(Request(100, 10, 30));
  scheduler.Drain();
  SequenceRequest next_turn = Request(100, 45, 1);
  std::fill_n(next_turn.tokens.begin() + 10, 30, kToken);
  scheduler.Submit(std::move(next_turn));
  EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(1, 32, 13)));
}

TEST(SchedulerTest, NothingIsSharedAcrossSaltsOrWithCachingOff) {
  for (const bool caching : {true, false}) {
    Stepper scheduler(/*num_blocks=*/16, /*max_num_seqs=*/8, /*budget=*/256, caching);
    scheduler.Submit(Request(100, 40, 1, "alice"));
    scheduler.Submit(Request(100, 40, 1, caching ? "bob" : "alice"));
    EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(0, 0, 40), FieldsAre(1, 0, 40)));
  }
}

TEST(SchedulerTest, PromptsThatFitOnlySinglyRunInTurn) {
  Stepper scheduler(/*num_blocks=*/8, /*max_num_seqs=*/8, /*budget=*/32);
  scheduler.Submit(Request(100, 80, 20));
  scheduler.Submit(Request(200, 80, 20));
  for (int step = 0; step < 3 + 19; ++step) {
    EXPECT_THAT(scheduler.Step(), ElementsAre(Field(&Share::id, 0)));
  }
  scheduler.Drain();
  EXPECT_EQ(scheduler.counters().generation_tokens, 40);
  EXPECT_EQ(scheduler.counters().preemptions, 0);
  EXPECT_EQ(scheduler.counters().prefix_cache_queries, 160);
}

// Two sequences that hold three blocks each of six, and are both about to need a fourth.
void FillSixBlocks(Stepper& scheduler) {
  scheduler.Submit(Request(100, 32, 20));
  scheduler.Submit(Request(200, 32, 20));
  for (int step = 0; step < 16; ++step) scheduler.Step();
  ASSERT_THAT(scheduler.Launch(), ElementsAre(FieldsAre(0, 47, 1), FieldsAre(1, 47, 1)));
}

TEST(SchedulerTest, APromptThatWaitsForBlocksCountsItsCacheHitsOnce) {
  Stepper scheduler(/*num_blocks=*/6);
  scheduler.Submit(Request(100, 40, 8));
  scheduler.Step();
  // It shares two of the first one's three blocks, and needs four more.
  SequenceRequest longer = Request(100, 90, 1);
  longer.tokens[32] = 0;
  scheduler.Submit(longer);
  for (int step = 0; step < 7; ++step) {
    EXPECT_THAT(scheduler.Step(), ElementsAre(Field(&Share::id, 0)));
    EXPECT_EQ(scheduler.counters().prefix_cache_hits, 0);
  }
  scheduler.Drain();
  EXPECT_EQ(scheduler.counters().prefix_cache_queries, 40 + 90);
  EXPECT_EQ(scheduler.counters().prefix_cache_hits, 32);
}

TEST(SchedulerTest, PreemptsTheYoungestWhichResumesFromItsCachedBlocks) {
  Stepper scheduler(/*num_blocks=*/6);
  FillSixBlocks(scheduler);
  scheduler.Land();
  for (const int position : {48, 49, 50}) {
    EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(0, position, 1)));
  }
  EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(1, 32, 17)));
  scheduler.Drain();

  const SchedulerCounters& counters = scheduler.counters();
  EXPECT_EQ(counters.preemptions, 1);
  EXPECT_EQ(counters.generation_tokens, 40);
  EXPECT_EQ(counters.prompt_tokens, 64);
  EXPECT_EQ(counters.prefix_cache_queries, 64);
  EXPECT_EQ(counters.prefix_cache_hits, 0);
}

TEST(SchedulerTest, ASequencePreemptedInFlightStillGetsThatToken) {
  Stepper scheduler(/*num_blocks=*/6);
  FillSixBlocks(scheduler);
  EXPECT_THAT(scheduler.Launch(), IsEmpty());
  EXPECT_EQ(scheduler.num_waiting(), 1);
  EXPECT_EQ(scheduler.num_used_blocks(), 6);
  EXPECT_EQ(scheduler.Land().size(), 2);
  EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(0, 48, 1)));
}

TEST(SchedulerTest, CancelFreesQueuedRunningAndPreemptedSequences) {
  Stepper scheduler(/*num_blocks=*/6);
  FillSixBlocks(scheduler);
  scheduler.Submit(Request(300, 8, 8));
  scheduler.Launch();
  ASSERT_EQ(scheduler.counters().preemptions, 1);
  for (const SequenceId id : {0, 1, 2, 1, 99}) scheduler.Cancel(id);
  EXPECT_EQ(scheduler.num_running() + scheduler.num_waiting(), 0);
  EXPECT_THAT(scheduler.Land(), IsEmpty());
  EXPECT_EQ(scheduler.num_used_blocks(), 0);
  EXPECT_THAT(scheduler.Launch(), IsEmpty());
}

TEST(SchedulerTest, AnUrgentPromptGoesFirstButLeavesOthersTheirToken) {
  Stepper scheduler(/*num_blocks=*/32, /*max_num_seqs=*/8, /*budget=*/20);
  scheduler.Submit(Request(100, 5, 9));
  scheduler.Step();
  scheduler.Submit(Request(200, 8, 9));
  scheduler.Submit(Urgent(Request(300, 30, 9)));
  EXPECT_EQ(scheduler.num_prefill_tokens(), 38);
  EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(0, 5, 1), FieldsAre(2, 0, 19)));
  EXPECT_EQ(scheduler.num_prefill_tokens(), 19);
  EXPECT_THAT(scheduler.Step(),
              ElementsAre(FieldsAre(0, 6, 1), FieldsAre(2, 19, 11), FieldsAre(1, 0, 8)));
  EXPECT_EQ(scheduler.num_prefill_tokens(), 0);
}

TEST(SchedulerTest, AnUrgentSequenceTakesTheRowOfTheLastAndNoMore) {
  Stepper scheduler(/*num_blocks=*/32, /*max_num_seqs=*/2);
  scheduler.Submit(Request(100, 5, 9));
  scheduler.Submit(Request(200, 5, 9));
  scheduler.Launch();
  scheduler.Submit(Urgent(Request(300, 5, 9)));
  EXPECT_THAT(scheduler.Launch(), ElementsAre(FieldsAre(0, 5, 1)));
  scheduler.Land();
  EXPECT_THAT(scheduler.Launch(), ElementsAre(FieldsAre(0, 6, 1), FieldsAre(2, 0, 5)));
  EXPECT_EQ(scheduler.counters().preemptions, 1);
}

TEST(SchedulerTest, APreemptedSequenceResumesFromTheHostTier) {
  Stepper scheduler(/*num_blocks=*/6, /*max_num_seqs=*/8, /*budget=*/256, /*caching=*/false,
                    /*num_host_blocks=*/4);
  FillSixBlocks(scheduler);
  scheduler.Land();
  for (int step = 0; step < 3; ++step) scheduler.Step();
  EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(1, 48, 1)));
  EXPECT_EQ(scheduler.counters().blocks_restored, 1);
}

TEST(SchedulerTest, APinSaysWhichStepStillWritesItsBlocks) {
  Stepper scheduler(/*num_blocks=*/8, /*max_num_seqs=*/8, /*budget=*/32);
  scheduler.Submit(Request(100, 70, 4));
  scheduler.Step();
  scheduler.Launch();
  const Hold& hold = scheduler.Pin(HashesOf(Request(100, 100, 1)));
  ASSERT_EQ(hold.blocks.size(), 4);
  EXPECT_EQ(scheduler.LastStepOn(std::span(hold.blocks).first(2)), scheduler.num_committed_steps());
  EXPECT_EQ(scheduler.LastStepOn(hold.blocks), scheduler.num_committed_steps() + 1);
}

TEST(SchedulerTest, ASequenceCanBePinnedAfterTheOneWhoseBlocksItDuplicatedHasGone) {
  Stepper scheduler(/*num_blocks=*/8, /*max_num_seqs=*/8, /*budget=*/256, /*caching=*/false);
  scheduler.Submit(Request(100, 40, 1));
  scheduler.Submit(Request(100, 40, 8));
  scheduler.Step();
  scheduler.Submit(Request(200, 60, 1));
  scheduler.Step();
  EXPECT_EQ(scheduler.Pin(HashesOf(Request(100, 40, 1))).blocks.size(), 2);
}

TEST(SchedulerTest, ALeaseLeavesSequencesWhatTheyAreAboutToNeed) {
  Stepper scheduler(/*num_blocks=*/10);
  scheduler.Submit(Request(100, 32, 20));
  scheduler.Step();
  scheduler.Submit(Request(200, 32, 20));
  const Hold& hold = scheduler.Reserve(HashesOf(Request(100, 160, 1)));
  EXPECT_EQ(hold.num_filled, 2);
  EXPECT_EQ(hold.blocks.size(), 2 + 5);
}

TEST(SchedulerTest, AMigratedSequenceStartsFromItsLeaseAndIsNoNewPrompt) {
  Stepper scheduler(/*num_blocks=*/8, /*max_num_seqs=*/8, /*budget=*/256, /*caching=*/false);
  SequenceRequest request = Request(100, 70, 4);
  request.num_prompt_tokens = 60;
  const HoldId lease = scheduler.Reserve(HashesOf(request)).id;
  scheduler.Fill(lease, 3);
  scheduler.Submit(std::move(request), lease);
  scheduler.Release(lease);
  EXPECT_EQ(scheduler.num_used_blocks(), 3);
  EXPECT_EQ(scheduler.num_prefill_tokens(), 22);
  EXPECT_THAT(scheduler.Step(), ElementsAre(FieldsAre(0, 48, 22)));
  scheduler.Drain();
  EXPECT_EQ(scheduler.counters().prefill_tokens, 22);
  EXPECT_EQ(scheduler.counters().prompt_tokens, 0);
}

}  // namespace
}  // namespace baton
