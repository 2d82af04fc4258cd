#include "worker/engine/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_matchers.h"
#include "tests/worker/engine/client.h"
#include "tests/worker/engine/engine_fixture.h"
#include "tests/worker/engine/fake_gpu.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;

// Eleven sequences of three families of prompts, with every kind of sampling and of ending.
std::vector<v1::Submit> MixedSubmits() {
  std::vector<v1::Submit> submits;
  for (int id = 0; id < 11; ++id) {
    v1::Submit& submit = submits.emplace_back(MakeSubmit(id, id % 3, 1 + id * 29 % 70, 45 - id));
    v1::Sampler& sampler = *submit.mutable_sampler();
    sampler.set_seed(id);
    sampler.set_temperature(id % 2 == 0 ? 0 : 0.7F);
    if (id % 4 == 1) sampler.set_top_k(20);
    if (id % 3 == 0) sampler.set_repetition_penalty(1.5F);
    if (id % 3 == 1) sampler.set_frequency_penalty(0.5F);
    if (id % 5 == 2) (*sampler.mutable_logit_bias())[id] = 2;
    if (id % 4 != 3) continue;
    for (int token = 0; token < kVocabSize; token += 12) submit.add_stop_token_ids(token);
  }
  return submits;
}

TEST_F(EngineTest, TwoSwappedTokensAreEnoughToFailTheComparison) {
  Client client(Start());
  v1::Submit swapped = MakeSubmit(2, 1, 70, 1);
  swapped.mutable_token_ids()->SwapElements(3, 20);
  const float expected = client.Run(MakeSubmit(1, 1, 70, 1)).logprobs(0).logprob();
  EXPECT_GT(std::abs(client.Run(swapped).logprobs(0).logprob() - expected), kLogprobTolerance);
}

TEST_F(EngineTest, BatchedRunEqualsPlainRun) {
  options_.enable_prefix_caching = false;
  const EngineStats stats = ExpectPlainResults(MixedSubmits());
  EXPECT_LT(stats.steps, 50);
  EXPECT_EQ(stats.prefix_cache_queries, 0);
}

TEST_F(EngineTest, ChunkedRunEqualsPlainRun) {
  options_.max_num_batched_tokens = 7;
  ExpectPlainResults(MixedSubmits());
}

TEST_F(EngineTest, CachedRunEqualsPlainRun) {
  EXPECT_GT(ExpectPlainResults(MixedSubmits()).prefix_cache_hits, 0);
}

TEST_F(EngineTest, PreemptedRunEqualsPlainRun) {
  options_.kv_cache_tokens = 192;
  for (const bool caching : {true, false}) {
    options_.enable_prefix_caching = caching;
    EXPECT_GT(ExpectPlainResults(MixedSubmits()).preemptions, 0);
  }
}

TEST_F(EngineTest, PreemptedSequencesComeBackFromTheHostTier) {
  options_.kv_cache_tokens = 192;
  for (const bool caching : {true, false}) {
    options_.enable_prefix_caching = caching;
    options_.swap_space = 0;
    const EngineStats without = ExpectPlainResults(MixedSubmits());
    options_.swap_space = 0.01;
    const EngineStats with = ExpectPlainResults(MixedSubmits());
    EXPECT_GT(with.blocks_restored, 0);
    EXPECT_LT(with.prefill_tokens, without.prefill_tokens);
  }
}

TEST_F(EngineTest, AnEvictedPrefixIsRestoredInOneCopy) {
  options_.kv_cache_tokens = 256;
  options_.swap_space = 0.01;
  Client client(Start(/*on_gpu=*/true));
  const v1::SequenceOutput computed = client.Run(MakeSubmit(1, 1, 250, 4));
  client.Run(MakeSubmit(2, 2, 250, 4));
  gpu_.block_copy_calls = 0;
  const v1::SequenceOutput restored = client.Run(MakeSubmit(3, 1, 250, 4));
  ExpectSameOutput(restored, computed);
  EXPECT_EQ(restored.admission().cached_tokens(), 240);
  EXPECT_EQ(gpu_.block_copy_calls, 2) << "one for all the spills, one for all the restores";

  const EngineStats stats = engine_->stats();
  EXPECT_EQ(stats.prefill_tokens, 250 + 250 + 10);
  EXPECT_EQ(stats.blocks_spilled, 30);
  EXPECT_EQ(stats.blocks_restored, 15);
}

TEST_F(EngineTest, GraphRunEqualsPlainRunAndNeverDrainsTheDevice) {
  const EngineStats stats = ExpectPlainResults(MixedSubmits(), /*on_gpu=*/true);
  EXPECT_GE(gpu_.graph_launches, stats.steps - 2);
  EXPECT_EQ(gpu_.overlapped_waits, stats.steps - 1);
  EXPECT_EQ(gpu_.synchronizations, 0);
}

TEST_F(EngineTest, ChunkedPreemptedGpuRunEqualsPlainRun) {
  options_.max_num_batched_tokens = 5;
  options_.kv_cache_tokens = 192;
  for (const bool eager : {true, false}) {
    gpu_.used_bytes = 0;
    options_.enforce_eager = eager;
    EXPECT_GT(ExpectPlainResults(MixedSubmits(), /*on_gpu=*/true).preemptions, 0);
    EXPECT_EQ(gpu_.graph_launches == 0, eager);
    engine_.reset();
  }
}

TEST_F(EngineTest, ManyCachedPromptsInOneStepOverflowTheStagingSafely) {
  options_.max_num_batched_tokens = 12;
  options_.max_model_len = 128;
  std::vector<v1::Submit> submits;
  for (int id = 0; id < 10; ++id) {
    submits.push_back(MakeSubmit(id, 1, 113, 4));
    submits.back().set_token_ids(112, id);
  }
  ExpectPlainResults(submits, /*on_gpu=*/true);
  EXPECT_GT(gpu_.synchronizations, 0);
}

TEST_F(EngineTest, DrawsDependOnlyOnSeedChoiceAndPosition) {
  Client client(Start());
  uint64_t next_id = 0;
  const auto draw = [&](uint64_t seed, int choice, const std::vector<int32_t>& resumed = {}) {
    v1::Submit submit = MakeSubmit(next_id++, 1, 20, 24);
    submit.mutable_token_ids()->Add(resumed.begin(), resumed.end());
    submit.mutable_sampler()->set_temperature(1);
    submit.mutable_sampler()->set_presence_penalty(1);
    submit.mutable_sampler()->set_seed(seed);
    submit.mutable_sampler()->set_choice(choice);
    const v1::SequenceOutput output = client.Run(submit);
    std::vector<int32_t> tokens = resumed;
    tokens.insert(tokens.end(), output.token_ids().begin(), output.token_ids().end());
    return tokens;
  };
  const std::vector<int32_t> tokens = draw(5, 0);
  ASSERT_EQ(tokens.size(), 24);
  EXPECT_EQ(draw(5, 0), tokens);
  EXPECT_EQ(draw(5, 0, {tokens.begin(), tokens.begin() + 10}), tokens);
  EXPECT_NE(draw(5, 1), tokens);
  EXPECT_NE(draw(6, 0), tokens);
}

TEST_F(EngineTest, EndsAtAStopTokenOrAtTheEndOfTheContext) {
  options_.max_model_len = 32;
  Client client(Start());
  v1::Submit submit = MakeSubmit(1, 1, 27, 1000);
  (*submit.mutable_sampler()->mutable_logit_bias())[42] = 100;
  const v1::SequenceOutput clamped = client.Run(submit);
  EXPECT_THAT(clamped.token_ids(), AllOf(testing::SizeIs(5), Each(42)));
  EXPECT_EQ(clamped.finish_reason(), v1::FINISH_REASON_LENGTH);
  EXPECT_EQ(clamped.logprobs(0).top_token_ids_size(), 2);

  submit.set_sequence_id(2);
  submit.add_stop_token_ids(42);
  submit.mutable_sampler()->clear_logprobs();
  EXPECT_EQ(client.Run(submit).finish_reason(), v1::FINISH_REASON_STOP);
  const v1::SequenceOutput stopped = client.AwaitIdle().outputs[2];
  EXPECT_THAT(stopped.token_ids(), testing::ElementsAre(42));
  EXPECT_EQ(stopped.logprobs_size(), 0);
}

TEST_F(EngineTest, ReportsCacheHitsWithinOneSalt) {
  Client client(Start());
  v1::Submit salted = MakeSubmit(3, 1, 40, 2);
  salted.set_cache_salt("other tenant");
  client.Post({MakeSubmit(1, 1, 40, 2), MakeSubmit(2, 1, 40, 2), salted});
  EXPECT_EQ(client.AwaitEnd(1).admission().cached_tokens(), 0);
  EXPECT_EQ(client.AwaitEnd(2).admission().cached_tokens(), 32);
  EXPECT_EQ(client.AwaitEnd(3).admission().cached_tokens(), 0);
  EXPECT_GT(client.AwaitEnd(3).admission().queue_seconds(), 0);

  const EngineStats stats = engine_->stats();
  EXPECT_EQ(stats.prompt_tokens, 120);
  EXPECT_EQ(stats.prefix_cache_queries, 120);
  EXPECT_EQ(stats.prefix_cache_hits, 32);
  EXPECT_EQ(stats.generation_tokens, 6);
  EXPECT_GT(stats.device_memory_bytes, 0);
}

TEST_F(EngineTest, CancelFreesRunningAndQueuedSequences) {
  options_.max_num_seqs = 1;
  Client client(Start());
  client.Post({MakeSubmit(1, 1, 20, kEndless), MakeSubmit(2, 2, 20, kEndless)});
  const v1::Load load = client.Await([](auto& heard) { return !heard.outputs.empty(); }).load;
  EXPECT_EQ(load.num_running(), 1);
  EXPECT_EQ(load.num_waiting(), 1);
  EXPECT_GE(load.num_used_blocks(), 2);

  client.Post({}, {1, 2, 77});
  Client::Heard heard = client.AwaitIdle();
  EXPECT_EQ(heard.outputs[1].finish_reason(), v1::FINISH_REASON_UNSPECIFIED);
  EXPECT_FALSE(heard.outputs.contains(2));
  EXPECT_EQ(engine_->stats().num_used_blocks, 0);
}

TEST_F(EngineTest, ClosingASessionCancelsItsSequencesAlone) {
  Client staying(Start());
  {
    Client leaving(*engine_);
    leaving.Post({MakeSubmit(1, 1, 20, kEndless)});
    staying.Await([](auto& heard) { return heard.load.num_running() == 1; });
    staying.Post({MakeSubmit(1, 2, 20, 50)});
  }
  EXPECT_EQ(staying.AwaitEnd(1).token_ids_size(), 50);
  staying.AwaitIdle();
  EXPECT_LT(engine_->stats().generation_tokens, kContext / 2);
}

TEST_F(EngineTest, ASessionMayOutliveABusyEngine) {
  Client client(Start());
  client.Post({MakeSubmit(1, 1, 20, kEndless)});
  client.Await([](auto& heard) { return !heard.outputs.empty(); });
  engine_.reset();
  client.Post({MakeSubmit(2, 1, 20, 1)});
  EXPECT_FALSE(client.Await([](auto&) { return true; }).outputs.contains(2));
}

TEST_F(EngineTest, ABadSubmitEndsAlone) {
  Client client(Start());
  v1::Submit bad = MakeSubmit(2, 1, 8, 4);
  bad.set_token_ids(3, kVocabSize);
  client.Post({MakeSubmit(1, 1, 8, 4), bad, MakeSubmit(3, 1, 8, 4), MakeSubmit(3, 1, 8, 4)});
  EXPECT_EQ(client.AwaitEnd(1).token_ids_size(), 4);
  Client::Heard heard = client.AwaitIdle();
  EXPECT_EQ(heard.outputs[2].error().code(), static_cast<int>(absl::StatusCode::kInvalidArgument));
  EXPECT_THAT(heard.outputs[2].error().message(), HasSubstr("token_ids has the token id 200"));
  EXPECT_THAT(heard.outputs[3].error().message(), HasSubstr("sequence_id 3 is in use"));
  EXPECT_EQ(heard.outputs[3].token_ids_size(), 0);
}

TEST_F(EngineTest, HelloDescribesTheModelAndAContextCutToTheCache) {
  options_.model_folder /= "";
  options_.kv_cache_tokens = 100;
  const v1::Hello hello = Start().hello();
  EXPECT_EQ(hello.model().name(), "tiny model");
  EXPECT_EQ(hello.model().vocab_size(), kVocabSize);
  EXPECT_EQ(hello.num_blocks(), 7);
  EXPECT_EQ(hello.model().max_model_len(), 7 * hello.block_size());
  EXPECT_EQ(hello.max_num_seqs(), 12);
  EXPECT_EQ(Client(*engine_).Run(MakeSubmit(1, 1, 100, 100)).token_ids_size(), 12);
  EXPECT_NE(Start().hello().worker_id(), hello.worker_id());
}

TEST_F(EngineTest, FillsAGpuUpToItsLimitAndNeverPassesIt) {
  options_.gpu_memory_utilization = 0.75;
  options_.handoff_buffer_mb = 16;
  Client client(Start(/*on_gpu=*/true));
  client.Run(MakeSubmit(1, 1, 300, 4));
  EXPECT_LE(gpu_.peak_bytes, 768 * kMiB);
  EXPECT_GE(gpu_.peak_bytes, (768 - 260) * kMiB);
  EXPECT_EQ(engine_->stats().device_memory_bytes, gpu_.used_bytes);
}

TEST_F(EngineTest, RefusesAModelThatDoesNotFitBeforeLoadingIt) {
  gpu_.total_bytes = kMiB / 2;
  EXPECT_THAT(CreateOnGpu(),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("does not fit")));
  EXPECT_EQ(gpu_.peak_bytes, 0);
}

TEST_F(EngineTest, RefusesGraphsThatOutgrowTheirReserve) {
  gpu_.bytes_per_graph = 60 * kMiB;
  EXPECT_THAT(CreateOnGpu(),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("--enforce-eager")));
}

TEST_F(EngineTest, RefusesBadOptionsByName) {
  const std::vector<std::pair<std::string, std::function<void()>>> cases = {
      {"--max-model-len 32769 is more", [&] { options_.max_model_len = kContext + 1; }},
      {"--max-model-len must be", [&] { options_.max_model_len = 0; }},
      {"--max-num-seqs", [&] { options_.max_num_seqs = 0; }},
      {"--max-num-batched-tokens", [&] { options_.max_num_batched_tokens = -1; }},
      {"--kv-cache-tokens", [&] { options_.kv_cache_tokens = int64_t{1} << 40; }},
      {"--gpu-memory-utilization", [&] { options_.gpu_memory_utilization = 90; }},
      {"--gpu-memory-utilization", [&] { options_.gpu_memory_utilization = NAN; }},
      {"--swap-space", [&] { options_.swap_space = -1; }},
      {"--swap-space", [&] { options_.swap_space = NAN; }},
      {"--swap-space", [&] { options_.swap_space = 1e-9; }},
      {"--swap-space", [&] { options_.swap_space = 1e9; }},
      {"--step-timeout", [&] { options_.step_timeout = 0; }},
      {"--handoff-timeout", [&] { options_.handoff_timeout = INFINITY; }},
      {"--handoff-buffer-mb", [&] { options_.handoff_buffer_mb = -1; }},
      {"--dtype", [&] { options_.dtype = DType::kF32; }},
      {"model.safetensors", [&] { options_.load_format = LoadFormat::kAuto; }},
      {"config.json", [&] { options_.model_folder = folder_.path(); }},
  };
  const EngineOptions good = options_;
  for (const auto& [name, spoil] : cases) {
    options_ = good;
    spoil();
    EXPECT_THAT(CreateOnGpu().status().message(), HasSubstr(name));
  }
}

}  // namespace
}  // namespace baton
