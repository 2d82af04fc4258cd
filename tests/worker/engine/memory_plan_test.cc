#include "worker/engine/memory_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>

#include "absl/status/status_matchers.h"
#include "worker/engine/executor.h"

namespace baton {
namespace {

using ::absl_testing::IsOkAndHolds;
using ::absl_testing::StatusIs;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

constexpr size_t kGiB = size_t{1} << 30;
constexpr int kBlocksPerGiB = 512;

// An 8B model on an 80 GiB device, with 15 GiB loaded and 1 GiB to come.
MemorySituation Loaded(size_t free_gib, bool is_host = false) {
  return {
      .is_host = is_host,
      .memory = {.total_bytes = 80 * kGiB, .free_bytes = free_gib * kGiB, .used_bytes = 15 * kGiB},
      .pending_bytes = kGiB,
      .block_bytes = kGiB / kBlocksPerGiB,
      .max_num_seqs = 4,
      .max_model_len = 131072};
}

TEST(MemoryPlanTest, AGpuIsFilledToItsLimit) {
  EXPECT_THAT(PlanMemory({}, Loaded(65)), IsOkAndHolds(FieldsAre(56 * kBlocksPerGiB, 131072)));
}

TEST(MemoryPlanTest, OtherProcessesShrinkTheCacheAndTheContext) {
  EXPECT_THAT(PlanMemory({}, Loaded(5)), IsOkAndHolds(FieldsAre(4 * kBlocksPerGiB, 32768)));
}

TEST(MemoryPlanTest, TheHostGivesAQuarterButNoMoreThanCanBeFilled) {
  MemorySituation host = Loaded(33, /*is_host=*/true);
  EXPECT_THAT(PlanMemory({}, host), IsOkAndHolds(FieldsAre(8 * kBlocksPerGiB, 65536)));
  EXPECT_THAT(PlanMemory({.max_model_len = 131072}, host),
              IsOkAndHolds(FieldsAre(16 * kBlocksPerGiB, 131072)));
  host.max_model_len = 1000;
  EXPECT_THAT(PlanMemory({}, host), IsOkAndHolds(FieldsAre(4 * 63, 1000)));
}

TEST(MemoryPlanTest, KvCacheTokensOverrides) {
  EXPECT_THAT(PlanMemory({.kv_cache_tokens = 64}, Loaded(65)), IsOkAndHolds(FieldsAre(4, 64)));
  EXPECT_THAT(PlanMemory({.max_model_len = 65, .kv_cache_tokens = 64}, Loaded(65)),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("--max-model-len 65")));
}

TEST(MemoryPlanTest, ARefusalSaysWhatIsNeededWhatThereIsAndWhatToChange) {
  EXPECT_THAT(
      PlanMemory({.max_model_len = 131072, .gpu_memory_utilization = 0.25}, Loaded(65)),
      StatusIs(absl::StatusCode::kResourceExhausted,
               "the model does not fit: it needs 32.00 GiB, of which 16.00 GiB is KV cache for "
               "131072 tokens, but only 20.00 GiB is allowed (0.25 of the GPU's 80.00 GiB); raise "
               "--gpu-memory-utilization, or lower --max-model-len"));
  EXPECT_THAT(PlanMemory({.kv_cache_tokens = 65536}, Loaded(5)).status().message(),
              AllOf(HasSubstr("20.00 GiB of the GPU's 80.00 GiB is left by other processes"),
                    HasSubstr("lower --kv-cache-tokens")));
  EXPECT_THAT(PlanMemory({}, Loaded(1, /*is_host=*/true)).status().message(),
              AllOf(HasSubstr("1.00 GiB of host memory"), HasSubstr("smaller model")));
}

TEST(MemoryPlanTest, StagingIsASmallShareButNeverLessThanAFewBlocks) {
  EXPECT_EQ(StagingBytes({}, Loaded(65), 56 * kBlocksPerGiB), kGiB / 2);
  EXPECT_EQ(StagingBytes({}, Loaded(65), kBlocksPerGiB), kGiB / 8);
  EXPECT_EQ(StagingBytes({}, Loaded(65, /*is_host=*/true), kBlocksPerGiB), kGiB / 32);
  EXPECT_EQ(StagingBytes({.handoff_buffer_mb = 1025}, Loaded(65), 1), kGiB);
  EXPECT_EQ(StagingBytes({.handoff_buffer_mb = 1}, Loaded(65), 1), 4 * kGiB / kBlocksPerGiB);
  EXPECT_EQ(StagingBytes({.handoff_buffer_mb = 0}, Loaded(65), 1), 0);
}

TEST(GraphBatchSizesTest, DoubleAndThenStepUpToTheLimit) {
  EXPECT_THAT(GraphBatchSizes(1), ElementsAre(1));
  EXPECT_THAT(GraphBatchSizes(100),
              ElementsAre(1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 100));
}

}  // namespace
}  // namespace baton
