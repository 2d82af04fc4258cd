// A client, the router's service, its link and a worker's service, over real sockets on loopback.
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "baton/v1/inference.grpc.pb.h"
#include "gmock/gmock.h"
#include "grpcpp/grpcpp.h"
#include "gtest/gtest.h"
#include "router/router.h"
#include "services/grpc/channel.h"
#include "services/grpc/inference_service.h"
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
  FakeEngine() {
    hello_.set_max_num_seqs(8);
    *hello_.mutable_model() = ByteModelCard();
    // Beyond gRPC's default limit of 4 MiB, as real cards are.
    hello_.mutable_model()->mutable_text()->set_tokenizer_config_json(std::string(5 << 20, ' ') +
                                                                      "{}");
  }

  const v1::Hello& hello() const override { return hello_; }
  EngineStats stats() const override { return {}; }
  std::unique_ptr<EngineSession> OpenSession(ReportCallback on_report) override {
    return std::make_unique<Session>(cancels, std::move(on_report));
  }

  Mailbox<uint64_t> cancels;

 private:
  class Session final : public EngineSession {
   public:
    Session(Mailbox<uint64_t>& cancels, ReportCallback on_report)
        : cancels_(cancels), on_report_(std::move(on_report)) {}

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

std::string AddressOf(const GrpcServer& server) {
  return absl::StrCat("127.0.0.1:", server.port());
}

class LoopbackTest : public testing::Test {
 protected:
  LoopbackTest() {
    StartWorker(0);
    link_.emplace(router_, AddressOf(*worker_));
    server_ = GrpcServer::Start({}, {MakeInferenceService(router_)}).value();
    stub_ = v1::Inference::NewStub(OpenChannel(AddressOf(*server_)));
    worker_counts_.Take();
  }

  void StartWorker(int port) {
    worker_ =
        GrpcServer::Start({.port = port}, {MakeWorkerService([this] { return &engine_; })}).value();
  }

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
  Router router_{{.on_workers_changed = [this](int count) { worker_counts_.Put(count); }}};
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

TEST_F(LoopbackTest, ALostWorkerIsAnErrorAndTheLinkReconnects) {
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

}  // namespace
}  // namespace baton
