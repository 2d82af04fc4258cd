#include "worker/scheduler/speculation.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <span>
#include <vector>

#include "worker/scheduler/drafter.h"
#include "worker/scheduler/ngram_drafter.h"
#include "worker/scheduler/scheduler.h"

namespace baton {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::IsEmpty;
using Tokens = std::vector<int32_t>;

TEST(NgramDrafterTest, PrefersTheLongestMatchAndThenTheLatest) {
  const Tokens tokens = {1, 2, 3, 10, 11, 9, 2, 3, 20, 21, 1, 2, 3};
  EXPECT_THAT(NgramDrafter(1, 3).Lookup(tokens, 2), ElementsAre(10, 11));
  EXPECT_THAT(NgramDrafter(1, 2).Lookup(tokens, 2), ElementsAre(20, 21));
  EXPECT_THAT(NgramDrafter(4, 8).Lookup(tokens, 2), IsEmpty());
}

TEST(NgramDrafterTest, GoesRoundALoop) {
  EXPECT_THAT(NgramDrafter(2, 4).Lookup(Tokens{5, 1, 2, 1, 2}, 5), ElementsAre(1, 2, 1, 2, 1));
  EXPECT_THAT(NgramDrafter(1, 4).Lookup(Tokens{7, 7}, 2), ElementsAre(7, 7));
  EXPECT_THAT(NgramDrafter(1, 4).Lookup(Tokens{7}, 2), IsEmpty());
}

// Guesses that the token at each position is that position.
class CountingDrafter final : public Drafter {
 public:
  void Propose(std::span<Draft> drafts) override {
    for (Draft& draft : drafts) {
      const int length = static_cast<int>(draft.sequence->tokens.size());
      for (int index = 0; index < draft.max_tokens; ++index) draft.tokens.push_back(length + index);
    }
  }
};

class SpeculationTest : public testing::Test {
 protected:
  static SequenceRequest Request(int max_length) {
    return {.tokens = {0, 1}, .num_prompt_tokens = 2, .max_length = max_length};
  }

  // Runs a step of a model that draws each position plus `error`. Returns the tokens drafted.
  static int Step(Scheduler& scheduler, int error = 0) {
    const StepPlan& plan = *scheduler.Plan();
    const int num_drafted = static_cast<int>(plan.drafted.size());
    Tokens draws;
    for (const StepEntry& entry : plan.entries) {
      const int end = entry.start + entry.num_tokens;
      for (int row = end - entry.num_samples(); row < end; ++row) draws.push_back(row + 1 + error);
    }
    scheduler.Commit(draws);
    scheduler.CheckInvariants();
    return num_drafted;
  }

  CountingDrafter drafter_;
  SchedulerConfig config_ = {.num_blocks = 200,
                             .max_num_seqs = 64,
                             .max_num_batched_tokens = 256,
                             .speculation = {.drafter = &drafter_,
                                             .max_draft_tokens = 4,
                                             .max_num_rows = 256,
                                             .tokens_per_weight_read = 8}};
};

TEST_F(SpeculationTest, ADraftOverlapsThePlainStepBeforeItButNoneAfter) {
  Scheduler scheduler(config_);
  scheduler.Submit(Request(100));
  EXPECT_THAT(scheduler.Plan()->drafted, IsEmpty());
  // The first step draws the token at position 2.
  EXPECT_THAT(scheduler.Plan()->drafted, ElementsAre(3, 4, 5, 6));
  scheduler.Commit(Tokens{2});
  EXPECT_EQ(scheduler.Plan(), nullptr);
  // The fourth draw equals the draft, but follows a token that was never part of the sequence.
  EXPECT_EQ(scheduler.Commit(Tokens{3, 4, 50, 6, 7}).size(), 3U);
  EXPECT_THAT(scheduler.counters().accepted_by_position, ElementsAre(1, 1, 0, 0));
  const StepEntry& next = scheduler.Plan()->entries[0];
  EXPECT_EQ(next.start, 5);
  EXPECT_THAT(next.sequence->tokens, ElementsAre(0, 1, 2, 3, 4, 50));
}

TEST_F(SpeculationTest, AStopTokenInADraftEndsTheSequence) {
  Scheduler scheduler(config_);
  SequenceRequest request = Request(100);
  request.stop_tokens = {4};
  scheduler.Submit(request);
  Step(scheduler);
  scheduler.Plan();
  EXPECT_THAT(scheduler.Commit(Tokens{3, 4, 5, 6, 7}),
              ElementsAre(Field(&TokenOutput::finish, Finish::kNone),
                          Field(&TokenOutput::finish, Finish::kStop)));
  EXPECT_EQ(scheduler.num_used_blocks(), 0);
}

TEST_F(SpeculationTest, ADraftStopsShortOfTheLengthLimit) {
  Scheduler scheduler(config_);
  scheduler.Submit(Request(6));
  Step(scheduler);
  EXPECT_EQ(Step(scheduler), 2);
  EXPECT_EQ(scheduler.num_running(), 0);
}

TEST_F(SpeculationTest, SwitchesOffWhileDraftsFailAndOnWhenTheySucceed) {
  Scheduler scheduler(config_);
  scheduler.Submit(Request(3000));
  int wasted = 0;
  for (int step = 0; step < 1000; ++step) wasted += Step(scheduler, /*error=*/1);
  EXPECT_LT(wasted, 100);
  for (int step = 0; step < 100; ++step) Step(scheduler);
  EXPECT_EQ(Step(scheduler), 4);
}

TEST_F(SpeculationTest, DraftsShortenAndThenEndAsTheBatchGrows) {
  std::vector<int> lengths;
  for (const int num_seqs : {1, 10, 40}) {
    Scheduler scheduler(config_);
    for (int count = 0; count < num_seqs; ++count) scheduler.Submit(Request(40));
    Step(scheduler);
    lengths.push_back(Step(scheduler) / num_seqs);
  }
  // Chances of 0.8, 0.64, 0.51 and 0.41, against 1/9, 10/18 and 40/48.
  EXPECT_THAT(lengths, ElementsAre(4, 2, 0));
}

TEST_F(SpeculationTest, ACostlyDrafterOrABatchOverTheLimitDraftsNothing) {
  SchedulerConfig costly = config_;
  costly.speculation.draft_cost = 0.9;
  config_.speculation.max_batch_size = 1;
  for (const SchedulerConfig& config : {costly, config_}) {
    Scheduler scheduler(config);
    scheduler.Submit(Request(40));
    scheduler.Submit(Request(40));
    Step(scheduler);
    EXPECT_EQ(Step(scheduler), 0);
  }
}

}  // namespace
}  // namespace baton
