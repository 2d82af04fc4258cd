#include "services/bench/workload.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/temp_dir.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::HasSubstr;

constexpr int32_t kVocabSize = 50'000;

std::set<std::vector<int32_t>> Prompts(const LoadOptions& options) {
  const Workload workload = PlanWorkload(options).value();
  std::set<std::vector<int32_t>> prompts;
  for (const auto* requests : {&workload.warmups, &workload.measured}) {
    for (const PlannedRequest& request : *requests) prompts.insert(MakePrompt(request, kVocabSize));
  }
  return prompts;
}

TEST(WorkloadTest, PromptsAreDistinctAndFixedByTheSeed) {
  LoadOptions options{.input_len = 4, .num_prompts = 200, .num_warmups = 50};
  auto prompts = Prompts(options);
  EXPECT_EQ(prompts.size(), 250);
  EXPECT_EQ(prompts, Prompts(options));
  options.seed = 1;
  prompts.merge(Prompts(options));
  EXPECT_EQ(prompts.size(), 500);
}

TEST(WorkloadTest, ArrivalsArePoissonAtTheRate) {
  const auto requests = PlanWorkload({.num_prompts = 4001, .request_rate = 100}).value().measured;
  // Both bounds are four standard deviations. Of exponential gaps, 1/e are above their mean.
  EXPECT_NEAR(requests.back().arrival_seconds, 40, 2.5);
  int long_gaps = 0;
  for (size_t i = 1; i < requests.size(); ++i) {
    long_gaps += requests[i].arrival_seconds - requests[i - 1].arrival_seconds > 0.01;
  }
  EXPECT_NEAR(long_gaps, 1472, 122);
}

TEST(WorkloadTest, EqualHashIdsGiveEqualBlocks) {
  const TempDir dir;
  // As an editor on Windows might save it, and out of order.
  const std::string trace = dir.Write(
      "my trace.jsonl",
      "\xEF\xBB\xBF"
      R"({"timestamp": 2500, "input_length": 600, "output_length": 7.0, "hash_ids": [4, 6]})"
      "\r\n\r\n"
      R"({"timestamp": 1000, "input_length": 1024, "output_length": 9, "hash_ids": [4, 5]})");
  const auto requests = PlanWorkload({.trace = trace}).value().measured;
  ASSERT_EQ(requests.size(), 2);
  EXPECT_EQ(requests[0].arrival_seconds, 0);
  EXPECT_EQ(requests[1].arrival_seconds, 1.5);
  EXPECT_EQ(requests[1].output_len, 7);

  const std::vector<int32_t> first = MakePrompt(requests[0], kVocabSize);
  const std::vector<int32_t> second = MakePrompt(requests[1], kVocabSize);
  EXPECT_EQ(first.size(), 1024);
  EXPECT_EQ(second.size(), 600);
  EXPECT_EQ(std::ranges::mismatch(first, second).in1 - first.begin(), kTraceBlockTokens);

  EXPECT_EQ(PlanWorkload({.num_prompts = 1, .trace = trace}).value().measured.size(), 1);
  EXPECT_THAT(PlanWorkload({.num_prompts = 3, .trace = trace}).status().message(),
              HasSubstr("holds 2 requests"));
}

TEST(WorkloadTest, ABadTraceNamesItsLine) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"({"timestamp": 0, "input_len)", "the line is not valid JSON"},
      {"[]", "the line must be one JSON object"},
      {R"({"timestamp": 0})", "input_length is missing"},
      {R"({"timestamp": 0, "input_length": 0})", "input_length must be at least 1"},
      {R"({"timestamp": 0, "input_length": 513, "output_length": 1, "hash_ids": [1]})",
       "hash_ids must be an array of 2"},
  };
  const TempDir dir;
  for (const auto& [line, cause] : cases) {
    EXPECT_THAT(
        PlanWorkload({.trace = dir.Write("t", absl::StrCat("\n", line))}),
        StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(absl::StrCat("/t:2: ", cause))));
  }
  EXPECT_THAT(PlanWorkload({.trace = dir.path() / "absent"}),
              StatusIs(absl::StatusCode::kNotFound, HasSubstr("absent")));
  EXPECT_THAT(PlanWorkload({.trace = dir.path()}).status().message(), HasSubstr("directory"));
  EXPECT_THAT(PlanWorkload({.trace = dir.Write("t", "")}).status().message(),
              HasSubstr("holds 0 requests"));
}

TEST(WorkloadTest, ABadOptionNamesItsFlag) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const std::pair<LoadOptions, std::string_view> cases[] = {
      {{.input_len = 0}, "--input-len"},        {{.output_len = -1}, "--output-len"},
      {{.num_prompts = 0}, "--num-prompts"},    {{.max_concurrency = -1}, "--max-concurrency"},
      {{.request_rate = 0}, "--request-rate"},  {{.request_rate = kNan}, "--request-rate"},
      {{.temperature = kNan}, "--temperature"}, {{.top_p = 2}, "--top-p"},
      {{.num_warmups = -1}, "--num-warmups"},
  };
  for (const auto& [options, flag] : cases) {
    EXPECT_THAT(PlanWorkload(options),
                StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(flag)));
  }
}

}  // namespace
}  // namespace baton
