#include "services/grpc/worker_service.h"

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "baton/v1/worker.grpc.pb.h"
#include "gmock/gmock.h"
#include "grpcpp/grpcpp.h"
#include "gtest/gtest.h"
#include "services/grpc/server.h"
#include "worker/engine/engine.h"

namespace baton {
namespace {

constexpr size_t kMaxUnreadBytes = size_t{1} << 20;

// An engine with one session, whose thread is the test's.
class OneSessionEngine final : public Engine {
 public:
  OneSessionEngine() { hello_.set_worker_id("w"); }

  const v1::Hello& hello() const override { return hello_; }
  EngineStats stats() const override { return {}; }
  void Drain() override {}
  void WatchDrain(DrainCallback) override {}
  std::chrono::nanoseconds step_age() const override { return age; }

  std::unique_ptr<EngineSession> OpenSession(ReportCallback on_report) override {
    const absl::MutexLock lock(mutex_);
    on_report_ = std::move(on_report);
    return std::make_unique<Session>(*this);
  }

  void Report(v1::Report report) {
    const absl::MutexLock lock(mutex_);
    if (!closed.HasBeenNotified()) on_report_(std::move(report));
  }

  std::atomic<std::chrono::nanoseconds> age;
  v1::RouterMessage message;
  absl::Notification posted;
  absl::Notification closed;

 private:
  class Session final : public EngineSession {
   public:
    explicit Session(OneSessionEngine& engine) : engine_(engine) {}

    ~Session() override {
      const absl::MutexLock lock(engine_.mutex_);
      engine_.closed.Notify();
    }

    void Post(v1::RouterMessage message) override {
      engine_.message = std::move(message);
      engine_.posted.Notify();
    }

   private:
    OneSessionEngine& engine_;
  };

  v1::Hello hello_;
  absl::Mutex mutex_;
  ReportCallback on_report_;
};

v1::Report TokensFor(uint64_t sequence_id, int32_t first, int32_t count) {
  v1::Report report;
  v1::SequenceOutput& output = *report.add_outputs();
  output.set_sequence_id(sequence_id);
  for (int32_t i = 0; i < count; ++i) output.add_token_ids(first + i);
  return report;
}

class WorkerServiceTest : public testing::Test {
 protected:
  // Returns whether the worker said hello.
  bool Attach(bool loaded = true) {
    if (loaded) service_.Open(engine_);
    grpc::ChannelArguments arguments;
    // A small, fixed window, so that not reading soon stalls the worker's writes.
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetMaxReceiveMessageSize(-1);
    stub_ = v1::Worker::NewStub(
        grpc::CreateCustomChannel(absl::StrCat("127.0.0.1:", server_->port()),
                                  grpc::InsecureChannelCredentials(), arguments));
    stream_ = stub_->Attach(&context_);
    v1::WorkerMessage message;
    return stream_->Read(&message) && message.hello().worker_id() == "w";
  }

  OneSessionEngine engine_;
  WorkerService service_{
      {.max_unread_bytes = kMaxUnreadBytes, .stuck_after = std::chrono::seconds(10)}};
  std::unique_ptr<GrpcServer> server_ = GrpcServer::Start({}, {service_.grpc_service()}).value();
  std::unique_ptr<v1::Worker::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::RouterMessage, v1::WorkerMessage>> stream_;
};

TEST_F(WorkerServiceTest, IsUnavailableWhileLoading) {
  EXPECT_FALSE(Attach(/*loaded=*/false));
  EXPECT_EQ(stream_->Finish().error_code(), grpc::StatusCode::UNAVAILABLE);
}

TEST_F(WorkerServiceTest, PostsMessagesAndClosesTheSessionWithTheStream) {
  ASSERT_TRUE(Attach());
  v1::RouterMessage message;
  message.add_cancels(7);
  ASSERT_TRUE(stream_->Write(message));
  engine_.posted.WaitForNotification();
  EXPECT_THAT(engine_.message.cancels(), testing::ElementsAre(7));

  stream_->WritesDone();
  EXPECT_TRUE(stream_->Finish().ok());
  EXPECT_TRUE(engine_.closed.HasBeenNotified());
}

TEST_F(WorkerServiceTest, MergesReportsBehindASlowRouterAndLosesNothing) {
  ASSERT_TRUE(Attach());
  constexpr int kSteps = 2000;
  constexpr int kTokensPerStep = 100;
  for (int step = 0; step < kSteps; ++step) {
    v1::Report report = TokensFor(1, step * kTokensPerStep, kTokensPerStep);
    report.mutable_load()->set_num_running(step + 1 < kSteps ? 1 : 0);
    if (step + 1 == kSteps) report.mutable_outputs(0)->set_finish_reason(v1::FINISH_REASON_STOP);
    engine_.Report(std::move(report));
  }

  std::vector<int32_t> tokens;
  int num_messages = 0;
  v1::WorkerMessage message;
  do {
    ASSERT_TRUE(stream_->Read(&message));
    ASSERT_EQ(message.report().outputs_size(), 1);
    const auto& ids = message.report().outputs(0).token_ids();
    tokens.insert(tokens.end(), ids.begin(), ids.end());
    ++num_messages;
  } while (message.report().outputs(0).finish_reason() != v1::FINISH_REASON_STOP);

  std::vector<int32_t> expected(kSteps * kTokensPerStep);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(tokens, expected);
  EXPECT_LT(num_messages, kSteps);
  EXPECT_EQ(message.report().load().num_running(), 0);
}

TEST_F(WorkerServiceTest, KeepsCacheEventsInOrderBehindALargeSnapshotAndFlushesOnClose) {
  ASSERT_TRUE(Attach());
  const std::vector<std::string> hashes = {std::string(20 * kMaxUnreadBytes, 's'), "a", "a", "b"};
  for (size_t i = 0; i < hashes.size(); ++i) {
    v1::Report report;
    v1::CacheEvent& event = *report.add_cache_events();
    event.set_stored(i % 2 == 0);
    event.set_hashes(hashes[i]);
    report.add_fetch_results()->set_fetch_id(i);
    if (i == 2) report.set_transport("tcp");
    report.set_draining(i >= 2);
    engine_.Report(std::move(report));
  }
  service_.Close();

  v1::Report all;
  for (v1::WorkerMessage message; stream_->Read(&message);) all.MergeFrom(message.report());
  EXPECT_TRUE(stream_->Finish().ok());
  ASSERT_EQ(all.cache_events_size(), 4);
  ASSERT_EQ(all.fetch_results_size(), 4);
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(all.cache_events(i).stored(), i % 2 == 0);
    EXPECT_TRUE(all.cache_events(i).hashes() == hashes[i]);
    EXPECT_EQ(all.fetch_results(i).fetch_id(), i);
  }
  EXPECT_TRUE(all.draining());
  EXPECT_EQ(all.transport(), "tcp");
}

TEST_F(WorkerServiceTest, AnswersAPingDuringALongStepWithoutWakingTheEngine) {
  ASSERT_TRUE(Attach());
  engine_.age = std::chrono::seconds(9);
  v1::RouterMessage ping;
  ping.set_ping(true);
  ASSERT_TRUE(stream_->Write(ping));
  v1::WorkerMessage message;
  ASSERT_TRUE(stream_->Read(&message));
  EXPECT_TRUE(message.has_pong());
  EXPECT_FALSE(engine_.posted.HasBeenNotified());
}

TEST_F(WorkerServiceTest, AnswersNoPingWhileAStepIsStuck) {
  ASSERT_TRUE(Attach());
  engine_.age = std::chrono::seconds(11);
  v1::RouterMessage ping;
  ping.set_ping(true);
  ASSERT_TRUE(stream_->Write(ping));
  stream_->WritesDone();
  v1::WorkerMessage message;
  EXPECT_FALSE(stream_->Read(&message));
}

TEST_F(WorkerServiceTest, DropsARouterThatStopsReading) {
  ASSERT_TRUE(Attach());
  // About 10 MB in all.
  for (int step = 0; step < 200; ++step) engine_.Report(TokensFor(1, 1 << 30, 10'000));
  ASSERT_TRUE(engine_.closed.WaitForNotificationWithTimeout(absl::Seconds(30)));
  for (v1::WorkerMessage message; stream_->Read(&message);) {
  }
  EXPECT_EQ(stream_->Finish().error_code(), grpc::StatusCode::CANCELLED);
}

}  // namespace
}  // namespace baton
