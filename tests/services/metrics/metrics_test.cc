#include <array>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "services/metrics/exposition.h"
#include "services/metrics/router_metrics.h"
#include "services/metrics/worker_metrics.h"
#include "worker/engine/engine.h"

namespace baton {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

auto HasLine(const std::string& line) { return HasSubstr("\n" + line + "\n"); }

TEST(RouterMetricsTest, CountsEachOutcomeOnceAndTimesOnlyCompletedRequests) {
  RouterMetrics metrics("baton_");
  for (const Outcome outcome : {Outcome::kStop, Outcome::kLength, Outcome::kLength, Outcome::kAbort,
                                Outcome::kError, Outcome::kRejected}) {
    metrics.OnRequestEnd("m", {.outcome = outcome, .end_to_end_time = 2});
  }
  const std::string text = metrics.Text();
  const std::string ended = "baton_request_success_total{finished_reason=";
  EXPECT_THAT(text, HasLine(ended + R"("stop",model_name="m"} 1)"));
  EXPECT_THAT(text, HasLine(ended + R"("length",model_name="m"} 2)"));
  EXPECT_THAT(text, HasLine(ended + R"("abort",model_name="m"} 1)"));
  EXPECT_THAT(text, HasLine(ended + R"("error",model_name="m"} 1)"));
  EXPECT_THAT(text, HasLine(R"(baton_request_rejected_total{model_name="m",reason="invalid"} 1)"));
  EXPECT_THAT(text, HasLine(R"(baton_e2e_request_latency_seconds_sum{model_name="m"} 6)"));
}

TEST(RouterMetricsTest, KeepsGapsBetweenOutputsApartFromTimePerToken) {
  RouterMetrics metrics("");
  metrics.OnStep("m", 4, std::array{1.0});
  metrics.OnRequestEnd("m", {.outcome = Outcome::kStop, .time_per_output_token = 0.25});
  const std::string text = metrics.Text();
  EXPECT_THAT(text, HasLine(R"(generation_tokens_total{model_name="m"} 4)"));
  EXPECT_THAT(text, HasLine(R"(inter_token_latency_seconds_sum{model_name="m"} 1)"));
  EXPECT_THAT(text, HasLine(R"(request_time_per_output_token_seconds_sum{model_name="m"} 0.25)"));
}

TEST(RouterMetricsTest, BucketsReachManyMinutes) {
  RouterMetrics metrics("");
  metrics.OnRequestEnd("m", {.outcome = Outcome::kStop, .end_to_end_time = 1500});
  const std::string bucket = R"(e2e_request_latency_seconds_bucket{model_name="m",le=)";
  EXPECT_THAT(metrics.Text(), HasLine(bucket + R"("600"} 0)"));
  EXPECT_THAT(metrics.Text(), HasLine(bucket + R"("1800"} 1)"));
}

TEST(RouterMetricsTest, CountsHandoffsByKindAndResultAndTimesThoseThatMovedKv) {
  RouterMetrics metrics("");
  metrics.OnFailover("m");
  metrics.OnHandoff("m", {.kind = HandoffKind::kDrain, .bytes = 4096, .seconds = 0.5});
  metrics.OnHandoff("m", {.kind = HandoffKind::kDrain, .result = HandoffResult::kRefused});
  for (const char* line : {
           R"(failovers_total{model_name="m"} 1)",
           R"(handoffs_total{kind="drain",model_name="m",result="moved"} 1)",
           R"(handoffs_total{kind="drain",model_name="m",result="refused"} 1)",
           R"(handoffs_total{kind="prefix_fetch",model_name="m",result="failed"} 0)",
           R"(handoff_bytes_total{kind="drain",model_name="m"} 4096)",
           R"(handoff_transfer_seconds_count{model_name="m"} 1)",
           R"(handoff_transfer_seconds_sum{model_name="m"} 0.5)",
       }) {
    EXPECT_THAT(metrics.Text(), HasLine(line));
  }
}

TEST(RouterMetricsTest, GivesEachRejectionItsReason) {
  using enum absl::StatusCode;
  RouterMetrics metrics("");
  for (const absl::StatusCode code : {kInvalidArgument, kUnimplemented, kUnauthenticated,
                                      kPermissionDenied, kResourceExhausted, kUnavailable}) {
    metrics.OnRequestEnd("m", {.outcome = Outcome::kRejected, .code = code});
  }
  const std::string rejected = R"(request_rejected_total{model_name="m",reason=)";
  for (const char* rest : {R"("invalid"} 2)", R"("unauthorized"} 2)", R"("queue_full"} 1)",
                           R"("unavailable"} 1)", R"("unknown_model"} 0)"}) {
    EXPECT_THAT(metrics.Text(), HasLine(rejected + rest));
  }
}

TEST(RouterMetricsTest, UnknownModelAddsOnlyRejections) {
  RouterMetrics metrics("");
  metrics.OnRequestEnd("", {.code = absl::StatusCode::kNotFound});
  metrics.OnRequestEnd("", {.code = absl::StatusCode::kNotFound});
  EXPECT_THAT(metrics.Text(),
              HasLine(R"(request_rejected_total{model_name="",reason="unknown_model"} 2)"));
  EXPECT_THAT(metrics.Text(), Not(HasSubstr("num_requests_running")));
}

TEST(WorkerMetricsTest, ReportsTheCacheAndEscapesTheName) {
  v1::Hello hello;
  hello.mutable_model()->set_name("a\"b\n");
  hello.set_block_size(16);
  hello.set_role(v1::ROLE_DECODE);
  hello.set_device("GPU");
  const std::string text =
      WorkerMetricsText("vllm:", hello, {.num_used_blocks = 2, .num_blocks = 8});
  EXPECT_THAT(text,
              HasLine(R"(vllm:worker_info{device="GPU",model_name="a\"b\n",role="decode"} 1)"));
  EXPECT_THAT(text, HasLine(R"(vllm:kv_cache_usage_perc{model_name="a\"b\n"} 0.25)"));
  EXPECT_THAT(text, HasLine(R"(vllm:kv_cache_capacity_tokens{model_name="a\"b\n"} 128)"));
}

TEST(ExpositionTest, MergesByFamilyAndLetsWorkersReplaceTheRoutersSummary) {
  const std::string router = "# TYPE a counter\na{m=\"{\"} 1\n# TYPE b gauge\nb{m=\"{\"} 0.5\n";
  const std::string worker = "# TYPE b gauge\nb{m=\"{\"} 1\n# TYPE c counter\nc{m=\"{\"} 2\n";
  EXPECT_EQ(MergeMetrics(router, {}), router);
  EXPECT_EQ(MergeMetrics(router, {{0, worker}, {2, worker}}), R"(# TYPE a counter
a{m="{"} 1
# TYPE b gauge
b{worker="0",m="{"} 1
b{worker="2",m="{"} 1
# TYPE c counter
c{worker="0",m="{"} 2
c{worker="2",m="{"} 2
)");
}

TEST(ExpositionTest, ChecksPrefixes) {
  for (const char* prefix : {"", "baton_", "vllm:"}) EXPECT_TRUE(IsValidMetricsPrefix(prefix));
  for (const char* prefix : {"9", "a-b", "a b", "__"}) EXPECT_FALSE(IsValidMetricsPrefix(prefix));
}

}  // namespace
}  // namespace baton
