// Sampler chains and prompt logprobs, under all that the engine does to a sequence.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/samplers/chain.h"
#include "proto/sampler_table.h"
#include "tests/worker/engine/engine_fixture.h"

namespace baton {
namespace {

// Biases narrow the choice, so that there are repeats for DRY and for drafts.
std::vector<v1::Submit> SubmitsWithChains() {
  std::vector<v1::Submit> submits;
  for (int id = 0; id < 8; ++id) {
    v1::Submit& submit = submits.emplace_back(MakeSubmit(id, id % 2, 1 + id * 29 % 70, 90 - id));
    v1::Sampler& sampler = *submit.mutable_sampler();
    sampler.set_seed(id);
    sampler.set_temperature(0.8F);
    for (const int token : {1, 2, 3}) (*sampler.mutable_logit_bias())[token] = 10 - token;
    if (id % 4 == 0) continue;
    if (id % 4 == 1) {
      submit.add_stop_token_ids(2);
      sampler.set_min_tokens(40);
      continue;
    }
    v1::SamplerChain& chain = *sampler.mutable_chain() = MakeChain(/*mirostat=*/id % 4 == 2);
    chain.add_dry_breaker_ids(3);
    sampler.add_banned_token_ids(id);
  }
  return submits;
}

TEST(SamplerTableTest, NamesEachSettingOfTheStagesOnce) {
  std::vector<std::string_view> settings;
  ChainParams().ForEachNumber(
      [&](std::string_view name, auto& /*setting*/) { settings.push_back(name); });
  std::vector<std::string_view> rows;
  for (const SamplerNumber& number : kSamplerNumbers) rows.push_back(number.name);
  EXPECT_THAT(rows, testing::UnorderedElementsAreArray(settings));
}

using SamplingTest = EngineTest;

TEST_F(SamplingTest, ChainsSurviveChunksAndPreemption) {
  options_.kv_cache_tokens = 256;
  options_.max_num_batched_tokens = 13;
  EXPECT_GT(ExpectPlainResults(SubmitsWithChains(), /*on_gpu=*/true).preemptions, 0);
  EXPECT_EQ(gpu_.synchronizations, 0);
}

TEST_F(SamplingTest, ChainsGiveTheSameWithDrafts) {
  options_.kv_cache_tokens = 2048;
  options_.speculative_config = R"({"method": "ngram", "num_speculative_tokens": 5})";
  EXPECT_GT(ExpectPlainResults(SubmitsWithChains(), /*on_gpu=*/true).accepted_by_position[1], 0);
}

TEST_F(SamplingTest, MirostatResumesOnlyFromTheStateThatCameWithTheTokens) {
  Client client(Start());
  v1::Submit submit = SubmitsWithChains()[2];
  // It starts out free, and is all but greedy well before the break.
  v1::SamplerChain& chain = *submit.mutable_sampler()->mutable_chain();
  chain.set_mirostat_mu(6);
  (*chain.mutable_numbers())["mirostat_tau"] = 0.01;
  (*chain.mutable_numbers())["mirostat_eta"] = 1;
  const v1::SequenceOutput whole = client.Run(submit);
  const int max_tokens = submit.max_tokens();
  submit.set_sequence_id(10);
  submit.set_max_tokens(20);
  const v1::SequenceOutput start = client.Run(submit);
  const std::vector<int32_t> rest(whole.token_ids().begin() + 20, whole.token_ids().end());

  submit.mutable_token_ids()->MergeFrom(start.token_ids());
  submit.set_max_tokens(max_tokens);
  submit.set_sequence_id(11);
  EXPECT_THAT(client.Run(submit).token_ids(), testing::Not(testing::ElementsAreArray(rest)));
  chain.set_mirostat_mu(start.mirostat_mu());
  submit.set_sequence_id(12);
  EXPECT_THAT(client.Run(submit).token_ids(), testing::ElementsAreArray(rest));
}

class PromptLogprobsTest : public EngineTest {
 protected:
  // Generates from one token, and expects those logprobs again when the result is a prompt. Its
  // blocks are cached by then, and other sequences compete for the steps.
  void ExpectLogprobsOfGeneration(bool on_gpu) {
    Client client(Start(on_gpu));
    v1::Submit source = MakeSubmit(0, 1, 1, 100);
    source.mutable_sampler()->set_temperature(1);
    const v1::SequenceOutput generated = client.Run(source);

    std::vector<v1::Submit> submits;
    for (int id = 1; id <= 4; ++id) {
      submits.push_back(MakeSubmit(10 + id, id, 20, 100));
      v1::Submit& submit = submits.emplace_back(MakeSubmit(id, 1, 1, 5));
      submit.mutable_token_ids()->MergeFrom(generated.token_ids());
      submit.mutable_token_ids()->Truncate(1 + 33 * (id - 1));
      submit.set_num_prompt_tokens(submit.token_ids_size());
      submit.mutable_sampler()->set_prompt_logprobs(id % 3);
    }
    client.Post(submits);
    for (int id = 1; id <= 4; ++id) {
      const v1::SequenceOutput output = client.AwaitEnd(id);
      EXPECT_EQ(output.token_ids_size(), 5);
      ASSERT_EQ(output.prompt_logprobs_size(), 33 * (id - 1));
      for (int i = 0; i < output.prompt_logprobs_size(); ++i) {
        const v1::SampledLogprobs& expected = generated.logprobs(i);
        ASSERT_NEAR(output.prompt_logprobs(i).logprob(), expected.logprob(), kLogprobTolerance);
        ASSERT_THAT(output.prompt_logprobs(i).top_token_ids(),
                    testing::ElementsAreArray(expected.top_token_ids().data(), id % 3));
      }
      EXPECT_EQ(client.AwaitEnd(10 + id).prompt_logprobs_size(), 0);
    }
    client.AwaitIdle();
    EXPECT_EQ(engine_->stats().generation_tokens, 100 + 4 * 105);
  }
};

TEST_F(PromptLogprobsTest, ComeInSlicesOfTheRowsThatAreFree) { ExpectLogprobsOfGeneration(false); }

TEST_F(PromptLogprobsTest, ComeOneAStepThroughAGraph) {
  options_.max_num_seqs = 1;
  options_.kv_cache_tokens = 256;
  ExpectLogprobsOfGeneration(true);
}

TEST_F(PromptLogprobsTest, ShareStepsWithDrafts) {
  options_.kv_cache_tokens = 256;
  options_.speculative_config = R"({"method": "ngram", "num_speculative_tokens": 5})";
  ExpectLogprobsOfGeneration(true);
}

}  // namespace
}  // namespace baton
