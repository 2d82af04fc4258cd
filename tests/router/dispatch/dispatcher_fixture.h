// A dispatcher whose workers and clock a test moves by hand. Every event is followed by Dispatch,
// and pings are answered by all workers but the frozen ones.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "router/dispatch/dispatcher.h"
#include "tests/router/test_models.h"

namespace baton {

class DispatcherFixture : public testing::Test {
 protected:
  static constexpr int kBlockSize = 4;
  static constexpr int kMaxQueued = 2;
  // A request that no worker has.
  static constexpr WorkerId kNowhere = 0;

  struct Attempt {
    WorkerId worker = kNowhere;
    v1::Submit submit;
    int num_new_tokens = 0;
  };
  struct SentFetch {
    WorkerId worker = kNowhere;
    v1::Fetch fetch;
  };

  // Made at first use, so that a test can set `options_`.
  Dispatcher& dispatcher() {
    if (!dispatcher_.has_value()) dispatcher_.emplace(options_);
    return *dispatcher_;
  }

  // `changes` is a Hello in text format.
  void AddWorker(WorkerId id, int max_num_seqs = 8, const std::string& changes = "") {
    auto hello = ParseMessage<v1::Hello>(absl::StrCat(
        "worker_id: 'w", id, "' transfer_address: 'ucx", id, "' max_num_seqs: ", max_num_seqs,
        " block_size: ", kBlockSize, " num_blocks: 1000 block_bytes: 100 prefix_caching: true",
        " model { name: 'm' max_model_len: 1000 }",
        " kv_identity { model: 'digest' dtype: 'bfloat16' layout: 'plain' }"));
    ASSERT_TRUE(google::protobuf::TextFormat::MergeFromString(changes, &hello)) << changes;
    dispatcher().AddWorker(id, absl::StrCat("node:", id), hello, now_);
    Dispatch();
  }

  void Kill(WorkerId id) {
    dispatcher().RemoveWorker(id, absl::UnavailableError("killed"), now_);
    ForgetWorker(id);
    Dispatch();
  }

  // The prompt repeats the request's id, which tells whose sequences a message holds.
  static Job MakeJob(RequestId id, int num_choices = 1, int num_tokens = 1) {
    Job job{.num_choices = num_choices};
    for (int i = 0; i < num_tokens; ++i) job.submit.add_token_ids(static_cast<int32_t>(id));
    job.submit.set_num_prompt_tokens(num_tokens);
    job.submit.set_max_tokens(100);
    return job;
  }

  absl::Status Submit(RequestId id, Job job, const std::string& model = "m") {
    absl::Status admitted = dispatcher().Reserve(model);
    if (!admitted.ok()) return admitted;
    dispatcher().Enqueue(id, model, std::move(job), now_);
    Dispatch();
    return absl::OkStatus();
  }

  WorkerId Place(RequestId id, int num_choices = 1, int num_tokens = 1) {
    ABSL_EXPECT_OK(Submit(id, MakeJob(id, num_choices, num_tokens)));
    return WorkerOf(id);
  }

  void Cancel(RequestId id) {
    dispatcher().Cancel(id);
    Dispatch();
  }

  // Returns how many outputs were still wanted.
  int Report(WorkerId id, const std::string& text) {
    const auto report = ParseMessage<v1::Report>(text);
    const int num_wanted = static_cast<int>(dispatcher().ApplyReport(id, report, now_).size());
    Dispatch();
    return num_wanted;
  }

  // Each token is its own index in the sequence, so that a lost or repeated one shows.
  void Decode(RequestId id, int num_tokens = 1, int choice = 0) {
    Attempt& attempt = attempts_.at({id, choice});
    std::string text = absl::StrCat("outputs { sequence_id: ", attempt.submit.sequence_id());
    for (int i = 0; i < num_tokens; ++i) {
      absl::StrAppend(&text,
                      " token_ids: ", attempt.submit.token_ids_size() + attempt.num_new_tokens++);
    }
    EXPECT_EQ(Report(attempt.worker, text + "}"), 1);
  }

  void Finish(RequestId id, int choice = 0) {
    const Attempt attempt = attempts_.extract({id, choice}).mapped();
    EXPECT_EQ(
        Report(attempt.worker, absl::StrCat("outputs { sequence_id: ", attempt.submit.sequence_id(),
                                            " token_ids: 0 finish_reason: FINISH_REASON_STOP }")),
        1);
  }

  // Moves the clock on, stopping at each deadline as the router's thread does.
  void Wait(Duration time) {
    const TimePoint end = now_ + time;
    while (now_ < end) {
      now_ = std::min(end, dispatcher().next_deadline().value_or(end));
      Dispatch();
    }
  }

  void Dispatch() {
    std::vector<WorkerId> pinged;
    do {
      for (const WorkerId id : std::exchange(pinged, {})) dispatcher().ApplyPong(id, now_);
      const Decisions decisions = dispatcher().Dispatch(now_);
      dispatcher().CheckInvariants();
      ASSERT_GT(dispatcher().next_deadline().value_or(TimePoint::max()), now_);
      Record(decisions);
      for (const auto& [worker, message] : decisions.messages) {
        if (message.ping() && !frozen_.contains(worker)) pinged.push_back(worker);
      }
    } while (!pinged.empty());
  }

  WorkerId WorkerOf(RequestId id, int choice = 0) const {
    const auto found = attempts_.find({id, choice});
    return found == attempts_.end() ? kNowhere : found->second.worker;
  }
  const v1::Submit& SubmitOf(RequestId id, int choice = 0) const {
    return attempts_.at({id, choice}).submit;
  }

  DispatchOptions options_ = {.routing = RoutingPolicy::kLeastLoad,
                              .max_queued_requests = kMaxQueued};
  TimePoint now_;
  std::set<WorkerId> frozen_;

  // What the workers run, by request and choice.
  std::map<std::pair<RequestId, int>, Attempt> attempts_;
  // Fetches that the test has not taken yet.
  std::vector<SentFetch> fetches_;
  // Fetch ids that no Submit has named and no release has ended, and their workers.
  std::map<uint64_t, WorkerId> leases_;
  // All that was decided so far.
  Decisions log_;
  std::map<RequestId, absl::Status> failures_;

 private:
  void ForgetWorker(WorkerId id) {
    std::erase_if(attempts_, [id](const auto& entry) { return entry.second.worker == id; });
    std::erase_if(leases_, [id](const auto& entry) { return entry.second == id; });
  }

  void Receive(WorkerId worker, const v1::RouterMessage& message) {
    for (const v1::Fetch& fetch : message.fetches()) {
      fetches_.push_back({worker, fetch});
      leases_[fetch.fetch_id()] = worker;
    }
    for (const v1::Submit& submit : message.submits()) {
      const std::pair<RequestId, int> key(submit.token_ids(0), submit.sampler().choice());
      EXPECT_TRUE(attempts_.emplace(key, Attempt{worker, submit}).second) << "it runs twice";
      leases_.erase(submit.fetch_id());
    }
    for (const uint64_t id : message.cancels()) {
      std::erase_if(attempts_, [&](const auto& entry) {
        return entry.second.worker == worker && entry.second.submit.sequence_id() == id;
      });
    }
    for (const uint64_t id : message.releases()) leases_.erase(id);
  }

  void Record(const Decisions& decisions) {
    for (const Decisions::Drop& drop : decisions.drops) ForgetWorker(drop.worker);
    for (const auto& [worker, message] : decisions.messages) Receive(worker, message);
    for (const auto& [id, status] : decisions.failures) {
      EXPECT_TRUE(failures_.emplace(id, status).second) << "it failed twice";
    }
    const auto append = [&](auto list) {
      (log_.*list).insert((log_.*list).end(), (decisions.*list).begin(), (decisions.*list).end());
    };
    append(&Decisions::messages);
    append(&Decisions::placements);
    append(&Decisions::drops);
    append(&Decisions::failovers);
    append(&Decisions::handoffs);
    append(&Decisions::warnings);
  }

  std::optional<Dispatcher> dispatcher_;
};

}  // namespace baton
