// Groups whose ranks are threads, against an engine of one rank on the same checkpoint.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "nlohmann/json.hpp"
#include "tests/support/safetensors_file.h"
#include "tests/worker/engine/engine_fixture.h"
#include "worker/engine/follower.h"
#include "worker/engine/group_options.h"
#include "worker/group/rank_group.h"

namespace baton {
namespace {

using absl_testing::IsOk;
using testing::HasSubstr;

// Two ranks hold two KV heads and one; of four ranks, two hold the same.
constexpr std::string_view kGroupConfig = R"({
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 200,
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 32768,
    "tie_word_embeddings": true})";

// Dummy weights depend on how they are divided, so these are in a file.
std::string RandomCheckpoint() {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<float> normal(0, 0.15F);
  nlohmann::json header;
  std::string data;
  const auto add = [&](const std::string& name, const std::vector<int>& shape) {
    const size_t start = data.size();
    for (int i = 0; i < shape[0] * (shape.size() > 1 ? shape[1] : 1); ++i) {
      const float value = shape.size() > 1 ? normal(random) : 1;
      data.append(reinterpret_cast<const char*>(&value), sizeof(value));
    }
    header["model." + name + ".weight"] = {
        {"dtype", "F32"}, {"shape", shape}, {"data_offsets", {start, data.size()}}};
  };
  add("embed_tokens", {kVocabSize, 32});
  add("norm", {32});
  for (const std::string layer : {"layers.0.", "layers.1."}) {
    for (const char* norm : {"input", "post_attention"}) add(layer + norm + "_layernorm", {32});
    add(layer + "self_attn.q_proj", {96, 32});
    for (const char* name : {"k", "v"}) add(layer + "self_attn." + name + "_proj", {48, 32});
    add(layer + "self_attn.o_proj", {32, 96});
    for (const char* name : {"gate", "up"}) add(layer + "mlp." + name + "_proj", {64, 32});
    add(layer + "mlp.down_proj", {32, 64});
  }
  return RawSafetensorsFile(header.dump(), data);
}

class ThreadGroup {
 public:
  // On the CPU, unless there is a fake GPU for each rank.
  ThreadGroup(EngineOptions options, int size, std::deque<FakeGpuState>* gpus = nullptr) {
    options.tensor_parallel_size = size;
    const auto open = [gpus](int rank) -> std::unique_ptr<Backend> {
      if (gpus == nullptr) return CreateCpuBackend(1);
      return std::make_unique<FakeGpu>(gpus->at(rank));
    };
    for (int rank = 0; rank < size; ++rank) {
      ranks_.push_back(std::make_shared<RankGroup>(
          RankGroupOptions{.rank = rank, .size = size, .timeout = std::chrono::minutes(1)}));
      if (rank == 0) continue;
      auto [near, far] = Socket::Pair().value();
      ranks_[0]->Attach(rank, std::move(near));
      ranks_[rank]->Attach(0, std::move(far));
      followers_.push_back(std::async(std::launch::async, Follower::Create, options, open(rank),
                                      std::ref(*ranks_[rank])));
    }
    engine_ = Engine::Create(options, open(0), ranks_[0]);
  }

  const absl::Status& status() const { return engine_.status(); }
  Engine& engine() { return *engine_.value(); }

 private:
  std::vector<std::shared_ptr<RankGroup>> ranks_;
  std::vector<std::future<absl::StatusOr<std::unique_ptr<Follower>>>> followers_;
  absl::StatusOr<std::unique_ptr<Engine>> engine_;
};

class GroupTest : public EngineTest {
 protected:
  GroupTest() {
    folder_.Write("tiny model/config.json", kGroupConfig);
    folder_.Write("tiny model/model.safetensors", RandomCheckpoint());
    options_.load_format = LoadFormat::kAuto;
    options_.kv_cache_tokens = 1024;
    options_.max_num_seqs = 6;
    for (FakeGpuState& gpu : gpus_) gpu.eager = true;
  }

  std::deque<FakeGpuState> gpus_{2};
};

TEST_F(GroupTest, EveryRankReplaysGraphsAndKeepsItsPartOfTheHostTier) {
  std::vector<v1::Submit> submits;
  for (int id = 1; id <= 5; ++id) {
    submits.push_back(MakeSubmit(id, id, 20 * id, 60));
    submits.back().mutable_sampler()->set_temperature(id % 2 == 0 ? 0.9F : 0);
    submits.back().mutable_sampler()->set_presence_penalty(0.5F);
    (*submits.back().mutable_sampler()->mutable_logit_bias())[id] = 2;
  }
  Client alone(Start());
  options_.kv_cache_tokens = 256;
  options_.swap_space = 0.001;
  ThreadGroup group(options_, 2, &gpus_);
  ASSERT_THAT(group.status(), IsOk());
  const int warm_up_launches = gpus_[1].graph_launches;
  Client client(group.engine());
  client.Post(submits);
  for (const v1::Submit& submit : submits) {
    ExpectSameOutput(client.AwaitEnd(submit.sequence_id()), alone.Run(submit));
  }
  client.AwaitIdle();
  EXPECT_GT(group.engine().stats().preemptions, 0);
  EXPECT_GT(group.engine().stats().blocks_restored, 0);
  for (const FakeGpuState& gpu : gpus_) EXPECT_GT(gpu.graph_launches, warm_up_launches + 50);
  EXPECT_GT(gpus_[0].overlapped_waits, 50);
}

TEST_F(GroupTest, EveryRankChecksTheDraftsOfRankZero) {
  Client alone(Start());
  options_.speculative_config =
      R"({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1})";
  ThreadGroup group(options_, 2, &gpus_);
  ASSERT_THAT(group.status(), IsOk());
  Client client(group.engine());
  for (int id = 1; id <= 3; ++id) {
    v1::Submit submit = MakeSubmit(id, id, 20 * id, 80);
    submit.mutable_sampler()->set_presence_penalty(0.5F);
    ExpectSameOutput(client.Run(submit), alone.Run(submit));
  }
  const EngineStats stats = group.engine().stats();
  EXPECT_GT(stats.accepted_by_position[3], 0);
  EXPECT_LT(stats.accepted_by_position[0], stats.drafts);
}

TEST_F(GroupTest, EveryRankRunsTheChainsAndScoresThePrompt) {
  Client alone(Start());
  ThreadGroup group(options_, 2, &gpus_);
  ASSERT_THAT(group.status(), IsOk());
  v1::Submit submit = MakeSubmit(1, 1, 30, 60);
  v1::Sampler& sampler = *submit.mutable_sampler();
  sampler.set_temperature(1);
  sampler.set_prompt_logprobs(0);
  *sampler.mutable_chain() = MakeChain(/*mirostat=*/true);
  for (int token = 0; token < kVocabSize; token += 9) sampler.add_allowed_token_ids(token);
  const v1::SequenceOutput output = Client(group.engine()).Run(submit);
  ExpectSameOutput(output, alone.Run(submit));
  EXPECT_EQ(output.prompt_logprobs_size(), 29);
}

TEST_F(GroupTest, TheTightestRankSetsTheCacheAndTheContext) {
  options_.kv_cache_tokens.reset();
  // Its libraries and its reserve take 559 MiB, and a block 4 KiB.
  gpus_[1].other_process_bytes = gpus_[1].total_bytes - 564 * kMiB;
  ThreadGroup group(options_, 2, &gpus_);
  ASSERT_THAT(group.status(), IsOk());
  const v1::Hello& hello = group.engine().hello();
  EXPECT_LT(hello.num_blocks(), 5 * 256);
  EXPECT_EQ(hello.model().max_model_len(), hello.num_blocks() * kBlockSize);
  EXPECT_EQ(Client(group.engine()).Run(MakeSubmit(1, 1, 40, 8)).token_ids_size(), 8);
}

TEST_F(GroupTest, ARankThatCannotStartIsNamed) {
  gpus_[1].other_process_bytes = gpus_[1].total_bytes;
  EXPECT_THAT(ThreadGroup(options_, 2, &gpus_).status().message(),
              HasSubstr("rank 1: the model does not fit"));
  options_.tensor_parallel_size = 2;
  EXPECT_THAT(Engine::Create(options_).status().message(), HasSubstr("needs as many ranks"));
}

// Each size takes the blocks from the one before it, so only the first computes them.
TEST_F(GroupTest, BlocksMoveBetweenAnySizes) {
  options_.handoff_buffer_mb = 1;
  v1::Submit submit = MakeSubmit(1, 1, 900, 8);
  auto source = std::make_unique<ThreadGroup>(options_, 1);
  const v1::SequenceOutput expected = Client(source->engine()).Run(submit);
  submit.set_fetch_id(9);
  for (const int size : {2, 2, 3, 2, 4, 4, 1}) {
    SCOPED_TRACE(size);
    auto destination = std::make_unique<ThreadGroup>(options_, size);
    {
      Client from(source->engine());
      Client to(destination->engine());
      const v1::FetchResult result = to.Fetch(MakeFetch(9, submit, source->engine()));
      EXPECT_EQ(result.error().message(), "");
      EXPECT_EQ(result.num_blocks_moved(), 56);
      ExpectSameOutput(to.Run(submit), expected);
      to.AwaitIdle();
      from.Await([&](const Client::Heard&) { return source->engine().stats().blocks_sent > 0; });
      from.AwaitIdle();
    }
    EXPECT_EQ(destination->engine().stats().prefill_tokens, 900 - 56 * kBlockSize);
    EXPECT_EQ(source->engine().stats().blocks_sent, 56);
    source = std::move(destination);
  }
}

TEST_F(GroupTest, TheKvIdentityTellsEncodingsApartButNotSizes) {
  const v1::KvIdentity plain = Start().hello().kv_identity();
  EXPECT_EQ(ThreadGroup(options_, 3).engine().hello().kv_identity().SerializeAsString(),
            plain.SerializeAsString());
  options_.quantization = "fp8";
  EXPECT_NE(Start().hello().kv_identity().model(), plain.model());
}

TEST(GroupOptionsTest, RanksGetAGpuEachOrAPartOfOne) {
  EngineOptions options = {.device_index = 2, .tensor_parallel_size = 8, .nnodes = 2};
  EXPECT_THAT(CheckGroupShape(options, 6), IsOk());
  EXPECT_THAT(CheckGroupShape(options, 0), IsOk());
  EXPECT_THAT(CheckGroupShape(options, 5).message(),
              HasSubstr("needs 4 GPUs on this host, and found 3 from --device-index 2"));
  EXPECT_EQ(OptionsForRank(options, 3, 16).device_index, 5);
  EXPECT_EQ(OptionsForRank(options, 3, 16).threads, 4);
  EXPECT_EQ(OptionsForRank(options, 3, 2).threads, 1);

  options.share_gpu = true;
  EXPECT_THAT(CheckGroupShape(options, 3), IsOk());
  EXPECT_EQ(OptionsForRank(options, 3, 16).device_index, 2);
  EXPECT_DOUBLE_EQ(OptionsForRank(options, 3, 16).gpu_memory_utilization, 0.9 / 8);
  options.node_rank = 2;
  EXPECT_THAT(CheckGroupShape(options, 3).message(), HasSubstr("--node-rank 2"));
}

}  // namespace
}  // namespace baton
