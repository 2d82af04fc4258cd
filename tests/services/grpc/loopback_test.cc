// A client, the router's service, its link and a worker's service, over real sockets on loopback.
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "baton/v1/inference.grpc.pb.h"
#include "gmock/gmock.h"
#include "grpcpp/grpcpp.h"
#include "gtest/gtest.h"
#include "router/router.h"
#include "services/grpc/address.h"
#include "services/grpc/channel.h"
#include "services/grpc/inference_service.h"
#include "services/grpc/membership.h"
#include "services/grpc/server.h"
#include "services/grpc/worker_link.h"
#include "services/grpc/worker_service.h"
#include "tests/router/fakes.h"
#include "tests/router/test_models.h"
#include "worker/engine/engine.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Says "ok", a token a report. It ends there only if max_tokens is 2, and otherwise hangs.
class FakeEngine final : public Engine {
 public:
  explicit FakeEngine(const std::string& id = "w") {
    hello_.set_worker_id(id);
    hello_.set_max_num_seqs(8);
    hello_.set_block_size(16);
    hello_.set_num_blocks(64);
    *hello_.mutable_model() = ByteModelCard();
    // Beyond gRPC's default limit of 4 MiB, as real cards are.
    hello_.mutable_model()->mutable_text()->set_tokenizer_config_json(std::string(5 << 20, ' ') +
                                                                      "{}");
  }

  const v1::Hello& hello() const override { return hello_; }
  EngineStats stats() const override { return {}; }
  void Drain() override {}
  void WatchDrain(DrainCallback) override {}
  std::chrono::nanoseconds step_age() const override { return {}; }
  std::unique_ptr<EngineSession> OpenSession(ReportCallback on_report) override {
    return std::make_unique<Session>(cancels, std::move(on_report));
  }

  Mailbox<uint64_t> cancels;

 private:
  class Session final : public EngineSession {
   public:
    Session(Mailbox<uint64_t>& cancels, ReportCallback on_report)
        : cancels_(cancels), on_report_(std::move(on_report)) {
      on_report_({});
    }

    void Post(v1::RouterMessage message) override {
      for (const v1::Submit& submit : message.submits()) {
        Emit(submit, 'o', false);
        Emit(submit, 'k', submit.max_tokens() == 2);
      }
      for (const uint64_t id : message.cancels()) cancels_.Put(id);
    }

   private:
    void Emit(const v1::Submit& submit, int32_t token_id, bool last) {
      v1::Report report;
      v1::SequenceOutput& output = *report.add_outputs();
      output.set_sequence_id(submit.sequence_id());
      output.add_token_ids(token_id);
      if (last) output.set_finish_reason(v1::FINISH_REASON_LENGTH);
      on_report_(std::move(report));
    }

    Mailbox<uint64_t>& cancels_;
    ReportCallback on_report_;
  };

  v1::Hello hello_;
};

std::unique_ptr<GrpcServer> Serve(Engine& engine, const GrpcServerOptions& options) {
  WorkerService service;
  service.Open(engine);
  return GrpcServer::Start(options, {service.grpc_service()}).value();
}

std::string AddressOf(const GrpcServer& server) {
  return absl::StrCat("127.0.0.1:", server.port());
}

class LoopbackTest : public testing::Test {
 protected:
  LoopbackTest() {
    StartWorker(0);
    link_.emplace(router_, AddressOf(*worker_));
    server_ = GrpcServer::Start({}, {MakeInferenceService(router_)}).value();
    stub_ = v1::Inference::NewStub(Dialer().Open(AddressOf(*server_)));
    worker_counts_.Take();
  }

  void StartWorker(int port) { worker_ = Serve(engine_, {.port = port}); }

  absl::StatusOr<v1::Completion> Generate(const std::string& request) {
    grpc::ClientContext context;
    v1::Completion reply;
    const grpc::Status status =
        stub_->Generate(&context, ParseMessage<v1::GenerateRequest>(request), &reply);
    if (!status.ok()) return FromGrpcStatus(status);
    return reply;
  }

  // A stream that has begun and will not finish.
  std::unique_ptr<grpc::ClientReader<v1::Completion>> OpenStream() {
    auto reader = stub_->GenerateStream(&context_, ParseMessage<v1::GenerateRequest>("text: 'a'"));
    v1::Completion delta;
    EXPECT_TRUE(reader->Read(&delta));
    return reader;
  }

  static absl::Status Drain(grpc::ClientReader<v1::Completion>& reader) {
    v1::Completion delta;
    while (reader.Read(&delta)) continue;
    return FromGrpcStatus(reader.Finish());
  }

  FakeEngine engine_;
  Mailbox<int> worker_counts_;
  Router router_{{.dispatch = {.failover = false},
                  .on_workers_changed = [this](int count) { worker_counts_.Put(count); }}};
  std::unique_ptr<GrpcServer> worker_;
  std::optional<WorkerLink> link_;
  std::unique_ptr<GrpcServer> server_;
  std::unique_ptr<v1::Inference::Stub> stub_;
  grpc::ClientContext context_;
};

TEST_F(LoopbackTest, GeneratesAWholeReply) {
  const v1::Completion reply = Generate("text: 'a' sampling { max_tokens: 2 n: 2 }").value();
  ASSERT_EQ(reply.choices_size(), 2);
  EXPECT_EQ(reply.choices(1).text(), "ok");
  EXPECT_EQ(reply.usage().completion_tokens(), 4);
}

TEST_F(LoopbackTest, StreamsAChat) {
  const auto reader = stub_->ChatStream(&context_, ParseMessage<v1::ChatRequest>(R"pb(
    conversation { messages { role: "u" content: "a" } }
    sampling { max_tokens: 2 }
  )pb"));
  std::string text;
  v1::Completion last;
  for (v1::Completion delta; reader->Read(&delta); last = delta) text += delta.choices(0).text();
  ABSL_EXPECT_OK(FromGrpcStatus(reader->Finish()));
  EXPECT_EQ(text, "ok");
  EXPECT_EQ(last.usage().prompt_tokens(), 4);
}

TEST_F(LoopbackTest, TokenizesAndListsModels) {
  v1::TokenizeResponse tokens;
  ASSERT_TRUE(
      stub_->Tokenize(&context_, ParseMessage<v1::TokenizeRequest>("text: 'Hi'"), &tokens).ok());
  EXPECT_THAT(tokens.token_ids(), ElementsAre('H', 'i'));
  grpc::ClientContext context;
  v1::ListModelsResponse models;
  ASSERT_TRUE(stub_->ListModels(&context, {}, &models).ok());
  EXPECT_EQ(models.models(0).name(), "bytes");
}

TEST_F(LoopbackTest, ErrorsKeepTheirCodeHoweverLongTheirText) {
  EXPECT_THAT(Generate("text: 'a' sampling { temperature: nan }"),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("temperature")));
  EXPECT_THAT(Generate("text: 'a' model: '" + std::string(100'000, '%') + "'"),
              StatusIs(absl::StatusCode::kNotFound));
}

TEST_F(LoopbackTest, ACancelReachesTheWorker) {
  const auto reader = OpenStream();
  context_.TryCancel();
  EXPECT_THAT(Drain(*reader), StatusIs(absl::StatusCode::kCancelled));
  EXPECT_EQ(engine_.cancels.Take(), 1);
}

TEST_F(LoopbackTest, ADeadlineReachesTheWorker) {
  // Connects first, so that the deadline is not spent on that.
  ABSL_ASSERT_OK(Generate("text: 'a' sampling { max_tokens: 2 }"));
  context_.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(1));
  v1::Completion reply;
  const grpc::Status status =
      stub_->Generate(&context_, ParseMessage<v1::GenerateRequest>("text: 'a'"), &reply);
  EXPECT_EQ(status.error_code(), grpc::StatusCode::DEADLINE_EXCEEDED);
  EXPECT_EQ(engine_.cancels.Take(), 2);
}

TEST_F(LoopbackTest, WithoutFailoverALostWorkerIsAnErrorAndTheLinkReconnects) {
  const auto reader = OpenStream();
  const int port = worker_->port();
  worker_.reset();
  EXPECT_THAT(Drain(*reader), StatusIs(absl::StatusCode::kUnavailable, HasSubstr("was lost")));
  EXPECT_EQ(worker_counts_.Take(), 0);

  StartWorker(port);
  EXPECT_EQ(worker_counts_.Take(), 1);
  ABSL_EXPECT_OK(Generate("text: 'a' sampling { max_tokens: 2 }"));
}

TEST_F(LoopbackTest, ShutdownEndsOpenStreamsAndTheirWork) {
  const auto reader = OpenStream();
  server_.reset();
  EXPECT_FALSE(Drain(*reader).ok());
  EXPECT_EQ(engine_.cancels.Take(), 1);
}

TEST_F(LoopbackTest, ATakenPortIsAnError) {
  EXPECT_THAT(GrpcServer::Start({.port = server_->port()}, {}).status().message(),
              HasSubstr(AddressOf(*server_)));
}

TEST(GrpcServerTest, ClosesAnIdleConnection) {
  FakeEngine engine;
  const auto server = Serve(engine, {.idle_timeout_ms = 500});
  const auto channel = Dialer().Open(AddressOf(*server));
  const auto deadline = std::chrono::system_clock::now() + std::chrono::seconds(10);
  ASSERT_TRUE(channel->WaitForConnected(deadline));
  EXPECT_TRUE(channel->WaitForStateChange(GRPC_CHANNEL_READY, deadline));
  EXPECT_TRUE(channel->WaitForConnected(deadline));
}

TEST(AddressTest, ReadsTargets) {
  EXPECT_EQ(ParseWorkerTarget("gpu-1.rack:80").value(), (WorkerTarget{"gpu-1.rack", 80, false}));
  EXPECT_EQ(ParseWorkerTarget("[::1]:80").value(), (WorkerTarget{"::1", 80, false}));
  EXPECT_EQ(ParseWorkerTarget("dns:///w.svc.:80").value(), (WorkerTarget{"w.svc.", 80, true}));
  EXPECT_EQ(JoinHostPort("::1", 80), "[::1]:80");
  for (const char* text : {"", "w", "w:", ":80", "w:0", "w:65536", "::1:80", "[]:80", "a b:80",
                           "dns:///w", "dns://w:80", "dns:w:80", "http://w:80"}) {
    EXPECT_FALSE(ParseWorkerTarget(text).ok()) << text;
  }
}

// Two workers share a port on two loopback addresses, behind a name that the test controls.
class MembershipTest : public testing::Test {
 protected:
  using Hosts = std::vector<std::string>;

  void Follow(std::chrono::milliseconds period) {
    const auto look_up = [this](const std::string&, const std::stop_token&) {
      const std::lock_guard lock(mutex_);
      ++num_lookups_;
      return answer_;
    };
    membership_.emplace(router_, std::vector<WorkerTarget>{{"workers", first_->port(), true}},
                        MembershipOptions{.look_up = look_up,
                                          .period = period,
                                          .period_after_failure = std::chrono::milliseconds(1)});
  }

  void Answer(absl::StatusOr<Hosts> answer) {
    const std::lock_guard lock(mutex_);
    answer_ = std::move(answer);
    num_lookups_ = 0;
  }

  // The second lookup begins once the first has been acted on.
  void AwaitLookups(int count) {
    for (;; absl::SleepFor(absl::Milliseconds(1))) {
      const std::lock_guard lock(mutex_);
      if (num_lookups_ >= count) return;
    }
  }

  // For longer than a link waits before it tries again.
  void ExpectNoChange() {
    absl::SleepFor(absl::Milliseconds(500));
    EXPECT_TRUE(worker_counts_.empty());
  }

  static constexpr std::chrono::milliseconds kOften{10};

  FakeEngine first_engine_{"first"};
  FakeEngine second_engine_{"second"};
  std::unique_ptr<GrpcServer> first_ = Serve(first_engine_, {});
  const GrpcServerOptions second_address_{.host = "127.0.0.2", .port = first_->port()};
  std::unique_ptr<GrpcServer> second_ = Serve(second_engine_, second_address_);
  Mailbox<int> worker_counts_;
  Router router_{{.on_workers_changed = [this](int count) { worker_counts_.Put(count); }}};

  std::mutex mutex_;
  absl::StatusOr<Hosts> answer_ = Hosts{"127.0.0.1"};
  int num_lookups_ = 0;
  std::optional<Membership> membership_;
};

TEST_F(MembershipTest, FindsANewAddressAndKeepsItThroughAFailedLookup) {
  Follow(kOften);
  EXPECT_EQ(worker_counts_.Take(), 1);
  Answer(Hosts{"127.0.0.2", "127.0.0.1", "127.0.0.2"});
  EXPECT_EQ(worker_counts_.Take(), 2);

  Answer(absl::UnavailableError("no name server"));
  AwaitLookups(2);
  second_.reset();
  EXPECT_EQ(worker_counts_.Take(), 1);
  second_ = Serve(second_engine_, second_address_);
  EXPECT_EQ(worker_counts_.Take(), 2);
}

TEST_F(MembershipTest, AnAddressThatLeavesKeepsItsStreamAndIsThenNotTriedAgain) {
  Answer(Hosts{"127.0.0.2"});
  Follow(kOften);
  EXPECT_EQ(worker_counts_.Take(), 1);
  Answer(Hosts{});
  AwaitLookups(2);
  ExpectNoChange();

  second_.reset();
  EXPECT_EQ(worker_counts_.Take(), 0);
  second_ = Serve(second_engine_, second_address_);
  ExpectNoChange();
  Answer(Hosts{"127.0.0.2"});
  EXPECT_EQ(worker_counts_.Take(), 1);
}

TEST_F(MembershipTest, ALostWorkerBringsTheNextLookupForward) {
  Follow(std::chrono::hours(1));
  EXPECT_EQ(worker_counts_.Take(), 1);
  Answer(Hosts{"127.0.0.2"});
  first_.reset();
  EXPECT_EQ(worker_counts_.Take(), 0);
  EXPECT_EQ(worker_counts_.Take(), 1);
}

TEST_F(MembershipTest, AWorkerWithTwoAddressesAttachesOnce) {
  second_.reset();
  second_ = Serve(first_engine_, second_address_);
  Answer(Hosts{"127.0.0.1", "127.0.0.2"});
  Follow(kOften);
  EXPECT_EQ(worker_counts_.Take(), 1);
  ExpectNoChange();
}

}  // namespace
}  // namespace baton
