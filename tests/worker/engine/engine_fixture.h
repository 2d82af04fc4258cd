// A tiny model with random weights, engines on it, and the comparison with its plain run.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/engine/client.h"
#include "tests/worker/engine/fake_gpu.h"
#include "worker/engine/engine.h"

namespace baton {

inline constexpr int kVocabSize = 200;
inline constexpr int kContext = 32768;
// More than any test waits for.
inline constexpr int kEndless = kContext;

inline constexpr std::string_view kConfig = R"({
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 200,
    "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32768})";

class EngineTest : public testing::Test {
 protected:
  EngineTest() {
    options_.model_folder = folder_.Write("tiny model/config.json", kConfig).parent_path();
    options_.load_format = LoadFormat::kDummy;
    options_.device = DeviceKind::kCpu;
    options_.threads = 1;
    options_.max_num_seqs = 12;
    options_.max_num_batched_tokens = 256;
    options_.handoff_buffer_mb = 0;
  }

  absl::StatusOr<std::unique_ptr<Engine>> CreateOnGpu() {
    return Engine::Create(options_, std::make_unique<FakeGpu>(gpu_));
  }

  Engine& Start(bool on_gpu = false) {
    engine_.reset();
    absl::StatusOr<std::unique_ptr<Engine>> engine =
        on_gpu ? CreateOnGpu() : Engine::Create(options_);
    CHECK_OK(engine);
    engine_ = *std::move(engine);
    return *engine_;
  }

  // Runs the sequences together, and expects what each gives alone, unchunked and uncached.
  EngineStats ExpectPlainResults(const std::vector<v1::Submit>& submits, bool on_gpu = false);

  TempDir folder_;
  EngineOptions options_;
  FakeGpuState gpu_;
  std::unique_ptr<Engine> engine_;
};

// Random weights make flat distributions, so a wrong KV entry shows far sooner in the logprobs than
// in the tokens. They are near -5, where a float's last place is 5e-7.
inline constexpr float kLogprobTolerance = 1e-5F;

inline void ExpectSameOutput(const v1::SequenceOutput& actual, const v1::SequenceOutput& expected) {
  ASSERT_FALSE(expected.token_ids().empty()) << expected.error().message();
  ASSERT_THAT(actual.token_ids(), testing::ElementsAreArray(expected.token_ids()));
  EXPECT_EQ(actual.finish_reason(), expected.finish_reason());
  ASSERT_EQ(actual.logprobs_size(), expected.token_ids_size());
  for (int i = 0; i < actual.logprobs_size(); ++i) {
    ASSERT_NEAR(actual.logprobs(i).logprob(), expected.logprobs(i).logprob(), kLogprobTolerance)
        << i;
  }
}

inline EngineStats EngineTest::ExpectPlainResults(const std::vector<v1::Submit>& submits,
                                                  bool on_gpu) {
  EngineOptions plain_options = options_;
  plain_options.enable_prefix_caching = false;
  plain_options.max_num_batched_tokens = 256;
  plain_options.kv_cache_tokens = 256;
  plain_options.swap_space = 0;
  plain_options.speculative_config.clear();
  const std::unique_ptr<Engine> plain_engine = Engine::Create(plain_options).value();
  Client plain(*plain_engine);

  Client client(Start(on_gpu));
  gpu_.graph_launches = gpu_.synchronizations = 0;
  client.Post(submits);
  for (const v1::Submit& submit : submits) {
    SCOPED_TRACE(submit.sequence_id());
    ExpectSameOutput(client.AwaitEnd(submit.sequence_id()), plain.Run(submit));
  }
  client.AwaitIdle();
  return engine_->stats();
}

}  // namespace baton
