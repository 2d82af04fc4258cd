// A router with workers that a test steps by hand.
#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "router/router.h"
#include "tests/router/fakes.h"
#include "tests/router/test_models.h"

namespace baton {

inline constexpr v1::FinishReason kGoesOn = v1::FINISH_REASON_UNSPECIFIED;
inline constexpr v1::FinishReason kStop = v1::FINISH_REASON_STOP;
inline constexpr v1::FinishReason kLength = v1::FINISH_REASON_LENGTH;

inline v1::SequenceOutput Output(uint64_t sequence_id, std::string_view bytes,
                                 v1::FinishReason reason = kGoesOn) {
  v1::SequenceOutput output;
  output.set_sequence_id(sequence_id);
  for (const unsigned char byte : bytes) output.add_token_ids(byte);
  output.set_finish_reason(reason);
  return output;
}

inline v1::SequenceOutput EndOfSequence(uint64_t sequence_id) {
  v1::SequenceOutput output = Output(sequence_id, "", kStop);
  output.add_token_ids(kByteModelEos);
  return output;
}

class RouterTest : public testing::Test {
 protected:
  // Workers that a test steps by hand answer no pings, so by default none is sent.
  static constexpr DispatchOptions kDispatch = {.max_queued_requests = 1,
                                                .worker_timeout = std::chrono::hours(1)};

  RouterTest() { StartRouter(kDispatch); }

  // Replaces the router, and gives the new one a worker.
  void StartRouter(const DispatchOptions& dispatch) {
    router_.reset();
    while (!worker_counts_.empty()) worker_counts_.Take();
    num_attached_ = 0;
    router_.emplace(RouterOptions{
        .dispatch = dispatch,
        .num_text_threads = 1,
        .max_stream_buffer_bytes = 100,
        .observer = &observer_,
        .on_request_end = [this](std::string_view,
                                 const RequestStats& stats) { ended_ids_.Put(stats.request_id); },
        .on_workers_changed = [this](int count) { worker_counts_.Put(count); },
        .on_worker_refused = [this](std::string_view,
                                    const absl::Status& cause) { refusals_.Put(cause); },
        .on_worker_silent =
            [this](std::string_view address) { silent_.Put(std::string(address)); }});
    worker_ = Attach(ByteModelCard());
    worker_counts_.Take();
  }

  // Whatever a test did, each of its requests has had exactly one outcome.
  void TearDown() override {
    router_.reset();
    for (; num_unseen_ends_ > 0 && !observer_.ends.empty(); --num_unseen_ends_) {
      observer_.ends.Take();
    }
    EXPECT_EQ(num_unseen_ends_, 0);
    EXPECT_TRUE(observer_.ends.empty());
    observer_.AwaitGauges({});
  }

  // It holds two sequences at most, since its window is one more than max_num_seqs.
  std::shared_ptr<FakeWorker> Attach(const v1::ModelCard& card, int block_size = 8) {
    auto hello = ParseMessage<v1::Hello>("max_num_seqs: 1 num_blocks: 10 transfer_address: 'ucx'");
    *hello.mutable_model() = card;
    hello.set_block_size(block_size);
    hello.set_worker_id(absl::StrCat("w", ++num_attached_));
    auto worker = std::make_shared<FakeWorker>();
    worker->id = router_->AttachWorker(absl::StrCat("node:", num_attached_), hello, worker);
    return worker;
  }

  void Detach(const FakeWorker& worker) {
    router_->DetachWorker(worker.id, absl::UnavailableError("socket closed"));
    worker_counts_.Take();
  }

  Generation Generate(const std::string& request, Delivery delivery = Delivery::kStream) {
    ++num_unseen_ends_;
    return router_->Generate(ParseMessage<v1::GenerateRequest>(request), delivery, "from-client");
  }

  // Generates, and waits until the worker has the request. Its choices go to `sequences_`.
  Generation Start(const std::string& sampling = "", Delivery delivery = Delivery::kStream) {
    Generation generation = Generate("text: 'Hi' sampling {" + sampling + "}", delivery);
    const v1::RouterMessage message = worker_->messages.Take();
    sequences_.clear();
    for (const v1::Submit& submit : message.submits()) sequences_.push_back(submit.sequence_id());
    return generation;
  }

  void Step(const std::vector<v1::SequenceOutput>& outputs) {
    v1::Report report;
    report.mutable_outputs()->Add(outputs.begin(), outputs.end());
    router_->DeliverReport(worker_->id, report);
  }

  void AskForNext(Generation& generation) {
    generation.Next([this](absl::StatusOr<v1::Completion> out) { outputs_.Put(std::move(out)); });
  }

  absl::StatusOr<v1::Completion> Read(Generation& generation) {
    AskForNext(generation);
    return outputs_.Take();
  }

  // Steps the first choice, and reads what that gave.
  v1::Choice Stream(Generation& generation, std::string_view bytes,
                    v1::FinishReason reason = kGoesOn) {
    Step({Output(sequences_[0], bytes, reason)});
    return Read(generation).value().choices(0);
  }

  // Also waits until the router has handled all that came before, and what that has posted.
  v1::ClusterStatus GetStatus() {
    router_->GetStatus([this](auto status) { statuses_.Put(*std::move(status)); });
    statuses_.Take();
    router_->GetStatus([this](auto status) { statuses_.Put(*std::move(status)); });
    return statuses_.Take();
  }

  void Drain(const std::string& worker) {
    v1::DrainRequest request;
    request.set_worker(worker);
    router_->Drain(request, [this](auto response) { drains_.Put(std::move(response)); });
  }

  RecordingObserver::End AwaitEnd() {
    --num_unseen_ends_;
    return observer_.ends.Take();
  }

  RecordingObserver observer_;
  Mailbox<int> worker_counts_;
  Mailbox<absl::Status> refusals_;
  Mailbox<std::string> silent_;
  Mailbox<std::string> ended_ids_;
  Mailbox<absl::StatusOr<v1::Completion>> outputs_;
  Mailbox<v1::ClusterStatus> statuses_;
  Mailbox<absl::StatusOr<v1::DrainResponse>> drains_;
  Mailbox<bool> idle_;
  std::optional<Router> router_;
  std::shared_ptr<FakeWorker> worker_;
  std::vector<uint64_t> sequences_;
  int num_unseen_ends_ = 0;
  int num_attached_ = 0;
};

}  // namespace baton
