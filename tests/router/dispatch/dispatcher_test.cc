// Admission, placement, failover, blame and health. Hand-offs are in handoffs_test.cc.
#include "router/dispatch/dispatcher.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/router/dispatch/dispatcher_fixture.h"

namespace baton {
namespace {

using ::absl::StatusCode;
using ::absl_testing::StatusIs;
using ::std::chrono::milliseconds;
using ::std::chrono::seconds;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::SizeIs;

using DispatcherTest = DispatcherFixture;
using FailoverTest = DispatcherFixture;
using HealthTest = DispatcherFixture;

TEST_F(DispatcherTest, SendsAllChoicesToOneWorkerInOneMessage) {
  AddWorker(1);
  AddWorker(2);
  Place(10, 3);
  ASSERT_THAT(log_.messages, SizeIs(1));
  for (int i = 0; i < 3; ++i) EXPECT_EQ(SubmitOf(10, i).sequence_id(), i + 1);
}

TEST_F(DispatcherTest, PlacesByOutstandingSequences) {
  AddWorker(1);
  AddWorker(2);
  EXPECT_EQ(Place(10, 3), 1);
  for (const RequestId id : {11, 12, 13}) EXPECT_EQ(Place(id), 2);
  EXPECT_NE(Place(14), Place(15));
}

TEST_F(DispatcherTest, LoadsWorkersInProportionToTheirSize) {
  AddWorker(1, 8);
  AddWorker(2, 32);
  std::map<WorkerId, int> counts;
  for (RequestId id = 10; id < 30; ++id) ++counts[Place(id)];
  EXPECT_EQ(counts[1], 4);
  EXPECT_EQ(counts[2], 16);
}

TEST_F(DispatcherTest, AvoidsTheLoadOfOtherRoutersWithoutCountingItsOwnTwice) {
  AddWorker(1);
  AddWorker(2);
  Report(1, "load { num_running: 3 }");
  EXPECT_EQ(Place(10, 2), 2);
  Report(2, "load { num_running: 2 }");
  EXPECT_EQ(Place(11, 2), 2);
  EXPECT_EQ(Place(12), 1);
}

TEST_F(DispatcherTest, IsNotStarvedByAnotherRouter) {
  AddWorker(1, 2);
  Report(1, "load { num_running: 1000 }");
  EXPECT_EQ(Place(10), 1);
}

TEST_F(DispatcherTest, QueuesBeyondTheWindowAndPlacesOldestFirst) {
  AddWorker(1, 1);
  Place(10, 2);
  EXPECT_EQ(Place(13), kNowhere);
  EXPECT_EQ(Place(12), kNowhere);
  EXPECT_THAT(Submit(14, MakeJob(14)), StatusIs(StatusCode::kResourceExhausted, HasSubstr("full")));

  Wait(seconds(3));
  Finish(10);
  EXPECT_EQ(log_.placements.back().request, 13);
  EXPECT_EQ(log_.placements.back().time_in_queue, seconds(3));
  EXPECT_EQ(Place(14), kNowhere);
}

TEST_F(DispatcherTest, PlacesByPriorityAndThenSharesBetweenCallers) {
  options_.max_queued_requests = 10;
  AddWorker(1, 1);
  Place(10, 2);
  const auto submit = [this](RequestId id, int priority, const std::string& caller) {
    Job job = MakeJob(id, 1, 20);
    job.submit.set_priority(priority);
    job.caller = caller;
    ABSL_EXPECT_OK(Submit(id, std::move(job)));
  };
  for (const RequestId id : {11, 12, 13}) submit(id, 0, "many");
  submit(14, 0, "few");
  submit(15, -1, "urgent");

  std::vector<RequestId> order;
  for (int i = 0; i < 5; ++i) {
    Finish(log_.placements.back().request);
    order.push_back(log_.placements.back().request);
  }
  EXPECT_THAT(order, ElementsAre(15, 11, 14, 12, 13));
}

TEST_F(DispatcherTest, CountsRequestsThatAreStillBeingTokenized) {
  AddWorker(1, 1);
  for (int i = 0; i < Dispatcher::Window(1) + kMaxQueued; ++i) {
    ABSL_EXPECT_OK(dispatcher().Reserve("m"));
  }
  EXPECT_THAT(dispatcher().Reserve("m"), StatusIs(StatusCode::kResourceExhausted));
  dispatcher().Release("m");
  ABSL_EXPECT_OK(dispatcher().Reserve("m"));
}

TEST_F(DispatcherTest, RunsARequestWiderThanAnyWorker) {
  AddWorker(1, 1);
  EXPECT_EQ(Place(10), 1);
  EXPECT_EQ(Place(11, 5), 1);
  EXPECT_EQ(Place(12), kNowhere);
  for (int choice = 0; choice < 5; ++choice) Finish(11, choice);
  EXPECT_EQ(WorkerOf(12), 1);
}

TEST_F(DispatcherTest, KeepsModelsApart) {
  AddWorker(1, 1);
  AddWorker(2, 1, "model { name: 'b' }");
  for (RequestId id = 10; id < 14; ++id) Place(id);
  EXPECT_THAT(Submit(14, MakeJob(14)), StatusIs(StatusCode::kResourceExhausted));
  ABSL_EXPECT_OK(Submit(15, MakeJob(15), "b"));
  EXPECT_THAT(Submit(16, MakeJob(16), "c"), StatusIs(StatusCode::kUnavailable));

  dispatcher().FailRequests("m", absl::AbortedError("replaced"));
  Dispatch();
  EXPECT_THAT(failures_, ElementsAre(Key(10), Key(11), Key(12), Key(13)));
  EXPECT_THAT(attempts_, SizeIs(1));
  EXPECT_EQ(WorkerOf(15), 2);
}

TEST_F(DispatcherTest, CancelsOnlyWhatStillRunsAndIgnoresLateOutput) {
  AddWorker(1);
  Place(10, 3);
  Finish(10, 0);
  dispatcher().CancelChoice(10, 0);
  dispatcher().CancelChoice(10, 1);
  Dispatch();
  EXPECT_THAT(log_.messages.back().message.cancels(), ElementsAre(2));
  Cancel(10);
  Cancel(10);
  EXPECT_THAT(log_.messages.back().message.cancels(), ElementsAre(3));
  EXPECT_EQ(Report(1, "outputs { sequence_id: 3 token_ids: 1 }"), 0);
  EXPECT_EQ(dispatcher().num_requests(), 0);
}

TEST_F(DispatcherTest, ACancelledRequestLeavesTheQueueAndANewWorkerTakesTheNext) {
  AddWorker(1, 1);
  Place(10, 2);
  Place(11);
  Place(12);
  Cancel(11);
  AddWorker(2, 1);
  EXPECT_EQ(WorkerOf(11), kNowhere);
  EXPECT_EQ(WorkerOf(12), 2);
}

TEST_F(DispatcherTest, SumsBlocksOverTheWorkersThatRemain) {
  AddWorker(1);
  AddWorker(2);
  Report(1, "load { num_used_blocks: 50 }");
  Report(2, "load { num_used_blocks: 30 }");
  Report(2, "load { num_used_blocks: 20 }");
  EXPECT_EQ(dispatcher().stats("m").num_used_blocks, 70);
  Kill(1);
  EXPECT_EQ(dispatcher().stats("m").num_used_blocks, 20);
  EXPECT_EQ(dispatcher().stats("m").num_blocks, 1000);
}

TEST_F(DispatcherTest, WarnsOfACacheEventThatItCannotRead) {
  AddWorker(1);
  Report(1, "cache_events { stored: true hashes: 'short' }");
  EXPECT_THAT(log_.warnings, ElementsAre(HasSubstr("node:1")));
}

TEST_F(FailoverTest, EachUnfinishedChoiceContinuesFromItsLastToken) {
  AddWorker(1);
  Place(10, 4);
  Decode(10, 3, 0);
  Finish(10, 1);
  Decode(10, 1, 2);
  AddWorker(2);
  Kill(1);
  EXPECT_THAT(SubmitOf(10, 0).token_ids(), ElementsAre(10, 1, 2, 3));
  EXPECT_EQ(WorkerOf(10, 1), kNowhere);
  EXPECT_THAT(SubmitOf(10, 2).token_ids(), ElementsAre(10, 1));
  EXPECT_THAT(SubmitOf(10, 3).token_ids(), ElementsAre(10));
  EXPECT_EQ(SubmitOf(10, 0).num_prompt_tokens(), 1);
  EXPECT_EQ(SubmitOf(10, 0).max_tokens(), 100);
  EXPECT_THAT(log_.failovers, ElementsAre("m"));
}

TEST_F(FailoverTest, ResumedRequestsGoFirstAndAreNotBoundByTheQueue) {
  AddWorker(1, 2);
  for (RequestId id = 10; id < 15; ++id) Place(id);
  for (RequestId id = 10; id < 13; ++id) Decode(id);
  Kill(1);
  EXPECT_EQ(dispatcher().status().num_queued_requests(), 5);
  AddWorker(2, 2);
  for (RequestId id = 10; id < 13; ++id) EXPECT_EQ(WorkerOf(id), 2);
  EXPECT_EQ(WorkerOf(13), kNowhere);
  EXPECT_THAT(failures_, IsEmpty());
}

TEST_F(FailoverTest, SkipsAWorkerThatIsTooSmall) {
  AddWorker(1);
  Place(10);
  Decode(10);
  AddWorker(2, 8, "num_blocks: 10");
  AddWorker(3, 8, "model { max_model_len: 50 }");
  AddWorker(4);
  Report(4, "load { num_running: 5 }");
  Kill(1);
  EXPECT_EQ(WorkerOf(10), 4);
}

TEST_F(FailoverTest, CanBeTurnedOff) {
  options_.failover = false;
  AddWorker(1);
  AddWorker(2);
  Kill(Place(10));
  EXPECT_THAT(failures_[10], StatusIs(StatusCode::kUnavailable, "killed"));
  EXPECT_THAT(log_.failovers, IsEmpty());
}

TEST_F(FailoverTest, WithNoWorkerRequestsWaitForABoundedTime) {
  options_.max_queued_requests = 10;
  AddWorker(1, 1);
  Place(10, 2);
  Place(11);
  Kill(1);
  Wait(seconds(29));
  Place(12);
  ABSL_ASSERT_OK(dispatcher().Reserve("m"));
  EXPECT_THAT(failures_, IsEmpty());

  Wait(seconds(1));
  EXPECT_THAT(failures_, ElementsAre(Key(10), Key(11), Key(12)));
  EXPECT_THAT(failures_[10],
              StatusIs(StatusCode::kUnavailable, "model \"m\" has no worker: killed"));
  dispatcher().Enqueue(13, "m", MakeJob(13), now_);
  Dispatch();
  EXPECT_TRUE(failures_.contains(13));
  EXPECT_THAT(Submit(14, MakeJob(14)), StatusIs(StatusCode::kUnavailable));
  EXPECT_FALSE(dispatcher().next_deadline().has_value());
  AddWorker(2);
  EXPECT_EQ(Place(14), 2);
}

TEST_F(FailoverTest, ARequestThatBringsDownTwoWorkersIsNotTriedOnAThird) {
  AddWorker(1);
  Place(10);
  Decode(10);
  // 12 is the cause. 11 is as new, and 10 is under way.
  Place(11);
  Place(12);
  for (const WorkerId id : {2, 3, 4}) AddWorker(id);
  Kill(1);
  EXPECT_NE(WorkerOf(12), WorkerOf(10));
  EXPECT_NE(WorkerOf(12), WorkerOf(11));
  Kill(WorkerOf(12));
  EXPECT_THAT(failures_, ElementsAre(Key(12)));
  EXPECT_THAT(failures_[12], StatusIs(StatusCode::kUnavailable, HasSubstr("not tried again")));
  EXPECT_THAT(attempts_, SizeIs(2));
}

TEST_F(FailoverTest, AWorkerTriesOneSuspectAndTakesNothingElseUntilItStarts) {
  AddWorker(1);
  Place(10);
  Place(11);
  AddWorker(2);
  Kill(1);
  EXPECT_EQ(Place(12), kNowhere);
  EXPECT_THAT(attempts_, SizeIs(1));
  Decode(10);
  EXPECT_EQ(WorkerOf(11), 2);
  EXPECT_EQ(WorkerOf(12), kNowhere);
  Decode(11);
  EXPECT_EQ(WorkerOf(12), 2);
}

TEST_F(FailoverTest, AStreamThatKillsWhoeverResumesItEndsToo) {
  for (const WorkerId id : {1, 2, 3, 4}) AddWorker(id);
  Place(10);
  Decode(10);
  for (int i = 0; i < 3; ++i) Kill(WorkerOf(10));
  EXPECT_THAT(failures_, ElementsAre(Key(10)));
}

TEST_F(FailoverTest, StreamsSurviveAnyNumberOfKillsAlsoWhileTheyAreRecomputed) {
  WorkerId worker = 1;
  AddWorker(worker, 32);
  for (RequestId id = 100; id < 132; ++id) Place(id);
  for (int round = 0; round < 100; ++round) {
    for (RequestId id = 100; id < 132; ++id) Decode(id);
    // One kill as they decode, one as all are recomputed, and one as the first is tried alone.
    for (int kill = 0; kill < 3; ++kill) {
      Kill(worker);
      AddWorker(++worker, 32);
    }
  }
  EXPECT_THAT(failures_, IsEmpty());
  ASSERT_EQ(SubmitOf(100).token_ids_size(), 101);
  for (int i = 1; i <= 100; ++i) EXPECT_EQ(SubmitOf(100).token_ids(i), i);
}

TEST_F(FailoverTest, AWorkerThatWasAlreadyDownDoesNotTryASuspect) {
  AddWorker(1);
  Place(10);
  AddWorker(2);
  frozen_ = {2};
  Kill(1);
  EXPECT_EQ(WorkerOf(10), kNowhere);
  Kill(2);
  AddWorker(3);
  EXPECT_EQ(WorkerOf(10), 3);
}

TEST_F(FailoverTest, ASubmitThatASilentWorkerCannotHaveSeenGivesNoStrike) {
  AddWorker(1);
  Place(10);
  Report(1, "");
  frozen_ = {1};
  Place(11);
  Wait(seconds(5));
  AddWorker(2);
  AddWorker(3);
  Kill(2);
  Kill(3);
  EXPECT_THAT(failures_, ElementsAre(Key(10)));
}

TEST_F(FailoverTest, ADrainingWorkerBlamesNobody) {
  AddWorker(1);
  Place(10);
  for (WorkerId id = 1; id < 5; ++id) {
    Report(id, "draining: true");
    Kill(id);
    AddWorker(id + 1);
  }
  EXPECT_EQ(WorkerOf(10), 5);
}

TEST_F(HealthTest, PingsASilentWorkerAndDropsItAtTheTimeout) {
  AddWorker(1);
  Place(10);
  Decode(10);
  AddWorker(2);
  Report(2, "load { num_running: 5 }");
  frozen_ = {1};
  Wait(milliseconds(999));
  EXPECT_FALSE(log_.messages.back().message.ping());
  Wait(milliseconds(1));
  EXPECT_TRUE(log_.messages.back().message.ping());
  EXPECT_EQ(Place(11), 2);

  Wait(milliseconds(3999));
  EXPECT_THAT(log_.drops, IsEmpty());
  Wait(milliseconds(1));
  ASSERT_THAT(log_.drops, SizeIs(1));
  EXPECT_EQ(log_.drops[0].worker, 1);
  EXPECT_THAT(log_.drops[0].cause.message(), HasSubstr("silent for 5000 ms"));
  EXPECT_EQ(WorkerOf(10), 2);
}

TEST_F(HealthTest, LeavesAloneAWorkerThatAnswersPingsOrReports) {
  AddWorker(1);
  Place(10);
  AddWorker(2);
  for (int i = 0; i < 200; ++i) {
    Wait(milliseconds(500));
    Report(2, "");
  }
  EXPECT_THAT(log_.drops, IsEmpty());
  EXPECT_EQ(std::ranges::count(log_.messages, 2, &Decisions::Message::worker), 0);
}

TEST_F(HealthTest, APauseOfTheRouterCondemnsNobody) {
  AddWorker(1);
  // The pong is waiting to be read when the router wakes.
  frozen_ = {1};
  Wait(seconds(1));
  now_ += seconds(600);
  Dispatch();
  dispatcher().ApplyPong(1, now_);
  frozen_.clear();
  Wait(seconds(10));
  EXPECT_THAT(log_.drops, IsEmpty());
}

}  // namespace
}  // namespace baton
