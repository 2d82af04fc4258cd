#include "services/bench/load_generator.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "baton/v1/inference.grpc.pb.h"
#include "gmock/gmock.h"
#include "grpcpp/grpcpp.h"
#include "gtest/gtest.h"
#include "proto/json.h"
#include "services/bench/load_recorder.h"
#include "tests/support/temp_dir.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::AllOf;
using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::FieldsAre;
using ::testing::Ge;
using ::testing::HasSubstr;
using ::testing::Lt;
using ::testing::SizeIs;

constexpr int32_t kVocabSize = 1000;

// Sends one token a message, and then ends with `status`.
class TokenWriter final : public grpc::ServerWriteReactor<v1::Completion> {
 public:
  TokenWriter(int32_t tokens, grpc::Status status) : left_(tokens), status_(std::move(status)) {
    delta_.add_choices()->add_token_ids(1);
  }

  void WriteNext() {
    if (left_ == 0) return Finish(status_);
    if (--left_ == 0) delta_.mutable_usage()->set_cached_tokens(2);
    StartWrite(&delta_);
  }
  void OnWriteDone(bool ok) override { ok ? WriteNext() : Finish(grpc::Status::CANCELLED); }
  void OnDone() override { delete this; }

 private:
  int32_t left_;
  grpc::Status status_;
  v1::Completion delta_;
};

// Answers only once `batch` streams are open, so a client that opens fewer never finishes.
class FakeRouter final : public v1::Inference::CallbackService {
 public:
  // Every `fail_every`th stream ends in an error; 0 is none.
  explicit FakeRouter(size_t batch = 1, size_t fail_every = 0)
      : batch_(batch), fail_every_(fail_every) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
  }
  ~FakeRouter() override { server_->Shutdown(); }

  std::string target() const { return absl::StrCat("127.0.0.1:", port_); }
  std::vector<v1::GenerateRequest> requests() {
    const std::scoped_lock lock(mutex_);
    return requests_;
  }

  grpc::ServerUnaryReactor* ListModels(grpc::CallbackServerContext* context,
                                       const v1::ListModelsRequest* /*request*/,
                                       v1::ListModelsResponse* reply) override {
    for (const char* name : {"first", "second"}) {
      v1::Model& model = *reply->add_models();
      model.set_name(name);
      model.set_vocab_size(kVocabSize);
      model.set_max_model_len(2048);
    }
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

  grpc::ServerWriteReactor<v1::Completion>* GenerateStream(
      grpc::CallbackServerContext* /*context*/, const v1::GenerateRequest* request) override {
    const std::scoped_lock lock(mutex_);
    requests_.push_back(*request);
    const bool fails = fail_every_ > 0 && requests_.size() % fail_every_ == 0;
    auto* writer = new TokenWriter(
        request->sampling().max_tokens(),
        fails ? grpc::Status(grpc::StatusCode::UNAVAILABLE, "worker lost") : grpc::Status::OK);
    held_.push_back(writer);
    if (held_.size() == batch_) {
      for (TokenWriter* held : std::exchange(held_, {})) held->WriteNext();
    }
    return writer;
  }

 private:
  size_t batch_;
  size_t fail_every_;
  std::mutex mutex_;
  std::vector<v1::GenerateRequest> requests_;
  std::vector<TokenWriter*> held_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

TEST(LoadGeneratorTest, HoldsAThousandStreamsOpenAtOnce) {
  const FakeRouter router(/*batch=*/1000);
  const LoadReport report =
      RunLoad({.target = router.target(), .input_len = 8, .output_len = 5, .num_prompts = 1000})
          .value();
  EXPECT_EQ(report.model, "first");
  EXPECT_EQ(report.completed, 1000);
  EXPECT_EQ(report.failed, 0);
  EXPECT_EQ(report.input_tokens, 8000);
  EXPECT_EQ(report.cached_tokens, 2000);
  EXPECT_EQ(report.output_tokens, 5000);
  EXPECT_EQ(report.gap_between_outputs.count, 4000);
}

TEST(LoadGeneratorTest, KeepsToTheConcurrencyLimit) {
  const FakeRouter router(/*batch=*/4);
  const LoadReport report =
      RunLoad({.target = router.target(), .num_prompts = 40, .max_concurrency = 4}).value();
  EXPECT_EQ(report.completed, 40);
  // Little's law: the mean number of requests in flight.
  EXPECT_LE(report.end_to_end.mean / 1000 * report.completed / report.duration_seconds, 4);
}

TEST(LoadGeneratorTest, SendsWhatTheOptionsSayAndLeavesWarmUpsOut) {
  FakeRouter router;
  const LoadOptions options{.target = router.target(),
                            .model = "second",
                            .input_len = 300,
                            .output_len = 3,
                            .num_prompts = 2,
                            .top_p = 0.5,
                            .num_warmups = 3};
  EXPECT_EQ(RunLoad(options).value().completed, 2);
  ASSERT_THAT(router.requests(), SizeIs(5));
  for (const v1::GenerateRequest& request : router.requests()) {
    EXPECT_EQ(request.model(), "second");
    EXPECT_THAT(request.tokens().ids(), AllOf(SizeIs(300), Each(AllOf(Ge(0), Lt(kVocabSize)))));
    const v1::SamplingParams& sampling = request.sampling();
    EXPECT_TRUE(sampling.ignore_eos());
    EXPECT_TRUE(sampling.has_temperature() && sampling.temperature() == 0);
    EXPECT_EQ(sampling.top_p(), 0.5);
  }
}

TEST(LoadGeneratorTest, WaitsForATracesTimestamps) {
  const FakeRouter router;
  const TempDir dir;
  const std::string trace = dir.Write("trace", R"(
      {"timestamp": 0, "input_length": 5, "output_length": 2, "hash_ids": [0]}
      {"timestamp": 200, "input_length": 6, "output_length": 1, "hash_ids": [0]})");
  const LoadReport report = RunLoad({.target = router.target(), .trace = trace}).value();
  EXPECT_EQ(report.input_tokens, 11);
  EXPECT_EQ(report.output_tokens, 3);
  EXPECT_GE(report.duration_seconds, 0.2);
}

TEST(LoadGeneratorTest, CountsFailedStreamsAndNoneOfTheirTokens) {
  const FakeRouter router(/*batch=*/1, /*fail_every=*/3);
  LoadOptions options{.target = router.target(), .output_len = 2, .num_prompts = 9};
  const LoadReport report = RunLoad(options).value();
  EXPECT_EQ(report.completed, 6);
  EXPECT_EQ(report.failed, 3);
  EXPECT_EQ(report.output_tokens, 12);
  EXPECT_EQ(report.first_error, "UNAVAILABLE: worker lost");
  options.num_warmups = 3;
  EXPECT_THAT(RunLoad(options).status().message(), HasSubstr("a warm-up failed"));
}

TEST(LoadGeneratorTest, RefusesARunThatTheTargetCannotServe) {
  const FakeRouter router;
  EXPECT_THAT(RunLoad({.target = router.target(), .model = "third"}),
              StatusIs(absl::StatusCode::kNotFound, HasSubstr("only first, second")));
  EXPECT_THAT(RunLoad({.target = router.target(), .input_len = 2000, .output_len = 49}),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("2049")));
  const TempDir dir;
  EXPECT_THAT(RunLoad({.target = absl::StrCat("unix:", dir.path().string(), "/absent")}),
              StatusIs(absl::StatusCode::kUnavailable, HasSubstr("no Baton router answers")));
}

auto SummaryIs(int64_t count, double mean, double p50, double p90, double p99) {
  const auto near = [](double value) { return DoubleNear(value, 1e-6); };
  return FieldsAre(count, near(mean), near(p50), near(p90), near(p99));
}

LoadReport ExampleReport() {
  LoadRecorder recorder;
  // The second stream gets four tokens in one message, and the third only one token in all.
  recorder.Add({}, {.input_tokens = 10, .outputs = {{0.1, 1}, {0.2, 1}}, .end_seconds = 0.2});
  recorder.Add({}, {.input_tokens = 10, .outputs = {{0.2, 1}, {0.4, 4}}, .end_seconds = 0.5});
  recorder.Add({}, {.input_tokens = 10, .outputs = {{0.6, 1}}, .end_seconds = 0.8});
  recorder.Add(absl::InternalError("bad\x1b[2J"), {.input_tokens = 10, .outputs = {{9, 9}}});
  recorder.Add({}, {.input_tokens = 10});
  return std::move(recorder).Report(/*duration_seconds=*/2);
}

TEST(LoadReportTest, MatchesFiguresWorkedByHand) {
  const LoadReport report = ExampleReport();
  EXPECT_EQ(report.completed, 3);
  EXPECT_EQ(report.failed, 2);
  EXPECT_DOUBLE_EQ(report.output_tokens_per_second, 4);
  EXPECT_DOUBLE_EQ(report.total_tokens_per_second, 19);
  EXPECT_DOUBLE_EQ(report.decode_tokens_per_second, 5 / 0.3);
  EXPECT_THAT(report.time_to_first_token, SummaryIs(3, 300, 200, 520, 592));
  EXPECT_THAT(report.time_per_output_token, SummaryIs(2, 75, 75, 95, 99.5));
  EXPECT_THAT(report.gap_between_outputs, SummaryIs(2, 150, 150, 190, 199));
  EXPECT_THAT(report.end_to_end, SummaryIs(3, 500, 500, 740, 794));
}

TEST(LoadReportTest, PrintsAsTextAndAsJson) {
  const LoadReport report = ExampleReport();
  EXPECT_THAT(FormatReportText(report),
              AllOf(HasSubstr("3 completed, 2 failed"), HasSubstr("INTERNAL: bad?[2J"),
                    HasSubstr("300.00     200.00     520.00     592.00")));
  const Json json = ParseJson(FormatReportJson(report), "the report").value();
  EXPECT_EQ(json.at("output_tokens_per_second").get<double>(), 4);
  EXPECT_EQ(json.at("first_error").get<std::string>(), report.first_error);
  EXPECT_EQ(json.at("end_to_end_ms").at("p90").get<double>(), report.end_to_end.p90);
}

}  // namespace
}  // namespace baton
