#include "router/dispatch/dispatcher.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr int kMaxQueued = 2;

class DispatcherTest : public testing::Test {
 protected:
  void AddWorker(WorkerId id, int max_num_seqs, const std::string& model = "m") {
    v1::Hello hello;
    hello.mutable_model()->set_name(model);
    hello.set_max_num_seqs(max_num_seqs);
    hello.set_num_blocks(100);
    dispatcher_.AddWorker(id, hello);
  }

  // The prompt is the request's id, which lets Dispatch tell whose sequences it sees.
  absl::Status Submit(RequestId id, int num_choices = 1, const std::string& model = "m") {
    absl::Status admitted = dispatcher_.Reserve(model);
    if (!admitted.ok()) return admitted;
    Job job{.num_choices = num_choices};
    job.submit.add_token_ids(static_cast<int32_t>(id));
    dispatcher_.Enqueue(id, model, std::move(job), now_);
    return absl::OkStatus();
  }

  Decisions Dispatch() {
    Decisions decisions = dispatcher_.Dispatch(now_);
    for (const auto& [worker, message] : decisions.messages) {
      for (const v1::Submit& submit : message.submits()) {
        worker_of_[submit.token_ids(0)] = worker;
        sequences_of_[submit.token_ids(0)].push_back(submit.sequence_id());
      }
    }
    return decisions;
  }

  // Submits and dispatches; 0 if the request had to queue.
  WorkerId Place(RequestId id, int num_choices = 1, const std::string& model = "m") {
    ABSL_EXPECT_OK(Submit(id, num_choices, model));
    Dispatch();
    return worker_of_.contains(id) ? worker_of_[id] : 0;
  }

  // Returns how many outputs were still wanted.
  int Finish(RequestId id, int choice = 0) {
    v1::Report report;
    v1::SequenceOutput& output = *report.add_outputs();
    output.set_sequence_id(sequences_of_.at(id).at(choice));
    output.set_finish_reason(v1::FINISH_REASON_STOP);
    return static_cast<int>(dispatcher_.ApplyReport(worker_of_.at(id), report).size());
  }

  void ReportLoad(WorkerId id, int num_running, int num_used_blocks = 0) {
    v1::Report report;
    report.mutable_load()->set_num_running(num_running);
    report.mutable_load()->set_num_used_blocks(num_used_blocks);
    dispatcher_.ApplyReport(id, report);
  }

  static std::vector<RequestId> Failed(const Decisions& decisions) {
    std::vector<RequestId> ids;
    for (const auto& [id, status] : decisions.failures) {
      EXPECT_THAT(status, StatusIs(absl::StatusCode::kUnavailable));
      ids.push_back(id);
    }
    return ids;
  }

  Dispatcher dispatcher_{kMaxQueued};
  TimePoint now_;
  std::map<RequestId, WorkerId> worker_of_;
  std::map<RequestId, std::vector<uint64_t>> sequences_of_;
};

TEST_F(DispatcherTest, SendsAllChoicesToOneWorkerInOneMessage) {
  AddWorker(1, 8);
  AddWorker(2, 8);
  ABSL_ASSERT_OK(Submit(10, 3));
  const Decisions decisions = Dispatch();
  ASSERT_EQ(decisions.messages.size(), 1);
  const v1::RouterMessage& message = decisions.messages[0].message;
  ASSERT_EQ(message.submits_size(), 3);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(message.submits(i).sampler().choice(), i);
  EXPECT_THAT(sequences_of_[10], ElementsAre(1, 2, 3));
}

TEST_F(DispatcherTest, PlacesByOutstandingSequences) {
  AddWorker(1, 8);
  AddWorker(2, 8);
  EXPECT_EQ(Place(10, 3), 1);
  for (const RequestId id : {11, 12, 13}) EXPECT_EQ(Place(id), 2);
  EXPECT_EQ(Place(14), 1);
  EXPECT_EQ(Place(15), 2);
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
  AddWorker(1, 8);
  AddWorker(2, 8);
  ReportLoad(1, 3);
  EXPECT_EQ(Place(10, 2), 2);
  ReportLoad(2, 2);
  EXPECT_EQ(Place(11), 2);
  EXPECT_EQ(Place(12), 1);
}

TEST_F(DispatcherTest, IsNotStarvedByAnotherRouter) {
  AddWorker(1, 2);
  ReportLoad(1, 1000);
  EXPECT_EQ(Place(10), 1);
}

TEST_F(DispatcherTest, QueuesBeyondTheWindowAndPlacesOldestFirst) {
  AddWorker(1, 1);
  EXPECT_EQ(Place(10), 1);
  EXPECT_EQ(Place(11), 1);
  EXPECT_EQ(Place(13), 0);
  EXPECT_EQ(Place(12), 0);
  EXPECT_THAT(Submit(14), StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("full")));

  now_ += std::chrono::seconds(3);
  Finish(10);
  const Decisions decisions = Dispatch();
  ASSERT_EQ(decisions.placements.size(), 1);
  EXPECT_EQ(decisions.placements[0].request, 13);
  EXPECT_EQ(decisions.placements[0].time_in_queue, std::chrono::seconds(3));
  ABSL_EXPECT_OK(Submit(14));
}

TEST_F(DispatcherTest, CountsRequestsThatAreStillBeingTokenized) {
  AddWorker(1, 1);
  for (int i = 0; i < Dispatcher::Window(1) + kMaxQueued; ++i) {
    ABSL_EXPECT_OK(dispatcher_.Reserve("m"));
  }
  EXPECT_THAT(dispatcher_.Reserve("m"), StatusIs(absl::StatusCode::kResourceExhausted));
  dispatcher_.Release("m");
  ABSL_EXPECT_OK(dispatcher_.Reserve("m"));
}

TEST_F(DispatcherTest, RunsARequestWiderThanAnyWorker) {
  AddWorker(1, 1);
  EXPECT_EQ(Place(10), 1);
  EXPECT_EQ(Place(11, 5), 1);
  EXPECT_EQ(Place(12), 0);
  for (int choice = 0; choice < 5; ++choice) Finish(11, choice);
  EXPECT_EQ(Dispatch().placements.size(), 1);
}

TEST_F(DispatcherTest, KeepsModelsApart) {
  AddWorker(1, 1, "a");
  AddWorker(2, 1, "b");
  for (RequestId id = 10; id < 14; ++id) Place(id, 1, "a");
  EXPECT_THAT(Submit(14, 1, "a"), StatusIs(absl::StatusCode::kResourceExhausted));
  EXPECT_EQ(Place(15, 1, "b"), 2);
  EXPECT_THAT(Submit(16, 1, "c"), StatusIs(absl::StatusCode::kUnavailable));
}

TEST_F(DispatcherTest, CancelsOnlyWhatStillRunsAndIgnoresLateOutput) {
  AddWorker(1, 8);
  Place(10, 3);
  EXPECT_EQ(Finish(10, 0), 1);
  dispatcher_.CancelChoice(10, 0);
  dispatcher_.CancelChoice(10, 1);
  dispatcher_.Cancel(10);
  dispatcher_.Cancel(10);
  const Decisions decisions = Dispatch();
  ASSERT_EQ(decisions.messages.size(), 2);
  EXPECT_THAT(decisions.messages[0].message.cancels(), ElementsAre(sequences_of_[10][1]));
  EXPECT_THAT(decisions.messages[1].message.cancels(), ElementsAre(sequences_of_[10][2]));
  EXPECT_EQ(Finish(10, 2), 0);
  EXPECT_EQ(dispatcher_.num_requests(), 0);
}

TEST_F(DispatcherTest, ACancelledRequestLeavesTheQueue) {
  AddWorker(1, 1);
  Place(10, 2);
  Place(11);
  dispatcher_.Cancel(11);
  Finish(10);
  EXPECT_THAT(Dispatch().messages, IsEmpty());
}

TEST_F(DispatcherTest, ALostWorkerFailsItsOwnRequestsAndTheLastOneAlsoTheQueue) {
  AddWorker(1, 1);
  AddWorker(2, 1);
  Place(10, 2);
  Place(11, 2);
  Place(12);
  ABSL_ASSERT_OK(dispatcher_.Reserve("m"));

  dispatcher_.RemoveWorker(1, absl::UnavailableError("lost"));
  EXPECT_THAT(Failed(Dispatch()), ElementsAre(10));
  dispatcher_.RemoveWorker(2, absl::UnavailableError("lost"));
  dispatcher_.Enqueue(13, "m", {}, now_);
  EXPECT_THAT(Failed(Dispatch()), ElementsAre(11, 12, 13));
  EXPECT_EQ(dispatcher_.num_requests(), 0);
  EXPECT_THAT(Submit(14), StatusIs(absl::StatusCode::kUnavailable, HasSubstr("no worker")));
}

TEST_F(DispatcherTest, ANewWorkerTakesFromTheQueue) {
  AddWorker(1, 1);
  Place(10, 2);
  Place(11);
  AddWorker(2, 1);
  Dispatch();
  EXPECT_EQ(worker_of_[11], 2);
}

TEST_F(DispatcherTest, SumsBlocksOverTheWorkersThatRemain) {
  AddWorker(1, 1);
  AddWorker(2, 1);
  ReportLoad(1, 1, 50);
  ReportLoad(2, 1, 30);
  ReportLoad(2, 1, 20);
  EXPECT_EQ(dispatcher_.stats("m").num_used_blocks, 70);
  dispatcher_.RemoveWorker(1, absl::UnavailableError("lost"));
  EXPECT_EQ(dispatcher_.stats("m").num_used_blocks, 20);
  EXPECT_EQ(dispatcher_.stats("m").num_blocks, 100);
}

TEST_F(DispatcherTest, EveryRequestEndsOnceUnderRandomEvents) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must replay.
  std::vector<WorkerId> workers;
  std::vector<RequestId> open;
  int num_ended = 0;
  for (uint64_t id = 1; id < 20'000; ++id) {
    const auto event = random() % 20;
    if (event == 0 && workers.size() < 3) {
      AddWorker(workers.emplace_back(id), 2);
    } else if (event == 1 && !workers.empty()) {
      dispatcher_.RemoveWorker(workers.front(), absl::UnavailableError("lost"));
      workers.erase(workers.begin());
    } else if (event < 12) {
      if (Submit(id).ok()) open.push_back(id);
    } else if (!open.empty()) {
      const RequestId request = open[random() % open.size()];
      if (event < 18 && worker_of_.contains(request)) {
        ASSERT_EQ(Finish(request), 1);
      } else {
        dispatcher_.Cancel(request);
      }
      num_ended += static_cast<int>(std::erase(open, request));
    }
    for (const RequestId request : Failed(Dispatch())) ASSERT_EQ(std::erase(open, request), 1);

    ASSERT_EQ(dispatcher_.num_requests(), open.size());
    const size_t room = workers.size() * Dispatcher::Window(2);
    const size_t num_placed =
        std::ranges::count_if(open, [this](RequestId id) { return worker_of_.contains(id); });
    ASSERT_EQ(num_placed, std::min(open.size(), room));
    ASSERT_LE(open.size(), workers.empty() ? 0 : room + kMaxQueued);
  }
  EXPECT_GT(num_ended, 1000);
}

}  // namespace
}  // namespace baton
