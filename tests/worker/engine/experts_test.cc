// Experts on the CPU beside a GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/worker/engine/engine_fixture.h"

namespace baton {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr std::string_view kNoSharedExpert = R"("model_type": "qwen3_moe")";
constexpr std::string_view kGatedSharedExpert = R"("model_type": "qwen2_moe")";
constexpr std::string_view kLatent = R"("model_type": "deepseek_v2", "kv_lora_rank": 64,
    "q_lora_rank": 32, "first_k_dense_replace": 1)";

class ExpertsTest : public EngineTest {
 protected:
  void WriteConfig(std::string_view fields) {
    folder_.Write("tiny model/config.json", absl::StrCat(R"({"vocab_size": 200, "hidden_size": 128,
        "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2,
        "num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 3,
        "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,)",
                                                         fields, "}"));
  }

  // The fake does not take back what weights and libraries held.
  void EmptyTheGpu() {
    engine_.reset();
    gpu_.used_bytes = 0;
  }

  // The last is long enough for the GPU to fetch the experts.
  static std::vector<v1::Submit> Submits() {
    return {MakeSubmit(1, 1, 5, 20), MakeSubmit(2, 2, 17, 12), MakeSubmit(3, 3, 100, 8)};
  }
};

TEST_F(ExpertsTest, AnySplitGivesWhatOneDeviceDoes) {
  options_.kv_cache_tokens = 256;
  options_.max_num_seqs = 4;
  for (const std::string_view family : {kNoSharedExpert, kGatedSharedExpert, kLatent}) {
    WriteConfig(family);
    for (const std::string count : {"0", "3", "all"}) {
      SCOPED_TRACE(absl::StrCat(family, " ", count));
      options_.cpu_experts = count;
      EmptyTheGpu();
      gpu_.host_calls = 0;
      ExpectPlainResults(Submits(), /*on_gpu=*/true);
      EXPECT_GT(gpu_.graph_launches, 10);
      EXPECT_EQ(gpu_.synchronizations, 0);
      EXPECT_EQ(gpu_.host_calls > 0, count != "0");
    }
  }
}

TEST_F(ExpertsTest, OnlyLongPromptsFetchTheExpertsAndNoneIfDeterministic) {
  WriteConfig(kNoSharedExpert);
  options_.kv_cache_tokens = 256;
  options_.cpu_experts = "all";
  for (const bool deterministic : {false, true}) {
    options_.deterministic = deterministic;
    EmptyTheGpu();
    Client client(Start(/*on_gpu=*/true));
    gpu_.borrowed_runs = gpu_.host_calls = 0;
    client.Run(MakeSubmit(1, 1, 20, 1));
    EXPECT_EQ(gpu_.borrowed_runs, 0);
    EXPECT_EQ(gpu_.host_calls, 3);
    client.Run(MakeSubmit(2, 2, 100, 1));
    EXPECT_EQ(gpu_.borrowed_runs, deterministic ? 0 : 3);
    EXPECT_EQ(gpu_.host_calls, deterministic ? 6 : 3);
  }
}

// The experts take 12 MiB each over the layers, and 384 MiB together.
constexpr std::string_view kLarge = R"("model_type": "qwen3_moe", "num_hidden_layers": 2,
    "hidden_size": 1024, "head_dim": 64, "moe_intermediate_size": 1024, "num_experts": 32)";

TEST_F(ExpertsTest, AutoFillsTheGpuAndARefusalNamesIt) {
  WriteConfig(kLarge);
  options_.kv_cache_tokens = 256;
  options_.max_num_seqs = 1;
  options_.max_num_batched_tokens = 8;
  options_.gpu_memory_utilization = 1;
  gpu_.total_bytes = 620 * kMiB;
  EXPECT_THAT(CreateOnGpu().status().message(),
              AllOf(HasSubstr("it needs 644."), HasSubstr("only 620.0 MiB"),
                    HasSubstr("fit with --cpu-experts auto, or with --tensor-parallel-size 2")));
  EXPECT_EQ(gpu_.peak_bytes, 0);

  options_.cpu_experts = "auto";
  std::vector<size_t> used_mebibytes;
  for (const size_t total : {620, 900, 1000}) {
    gpu_.total_bytes = total * kMiB;
    EmptyTheGpu();
    EXPECT_EQ(Client(Start(/*on_gpu=*/true)).Run(MakeSubmit(1, 1, 4, 2)).token_ids_size(), 2);
    used_mebibytes.push_back(gpu_.used_bytes / kMiB);
  }
  EXPECT_LT(used_mebibytes[0], 312);  // The libraries, and no expert.
  EXPECT_GT(used_mebibytes[1], used_mebibytes[0]);
  EXPECT_NEAR(used_mebibytes[2] - used_mebibytes[1], 100, 12);
}

}  // namespace
}  // namespace baton
