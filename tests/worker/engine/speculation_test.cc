#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_replace.h"
#include "tests/worker/engine/client.h"
#include "tests/worker/engine/engine_fixture.h"
#include "worker/engine/engine.h"
#include "worker/engine/speculative_config.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr std::string_view kNgram =
    R"({"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1})";
constexpr std::string_view kDraftModel = R"({"model": "draft", "num_speculative_tokens": 3})";

int64_t Accepted(const EngineStats& stats) {
  return std::reduce(stats.accepted_by_position.begin(), stats.accepted_by_position.end());
}

// Biases narrow the choice to a few tokens, so that lookups are right about as often as not.
std::vector<v1::Submit> RepetitiveSubmits() {
  std::vector<v1::Submit> submits;
  for (int id = 0; id < 6; ++id) {
    v1::Submit& submit = submits.emplace_back(MakeSubmit(id, id % 2, 1 + id * 29 % 70, 90 - id));
    v1::Sampler& sampler = *submit.mutable_sampler();
    sampler.set_seed(id);
    sampler.set_temperature(id % 2 == 0 ? 0 : 0.7F);
    for (const int token : {1, 2}) (*sampler.mutable_logit_bias())[token] = 8;
    if (id % 3 == 0) sampler.set_repetition_penalty(1.1F);
    if (id % 3 != 0) sampler.set_frequency_penalty(0.2F);
    if (id != 5) continue;
    for (int token = 0; token < kVocabSize; token += 12) submit.add_stop_token_ids(token);
  }
  return submits;
}

class SpeculatingEngineTest : public EngineTest {
 protected:
  SpeculatingEngineTest() {
    options_.kv_cache_tokens = 2048;
    options_.draft_model_folder = WriteDraftModel("200");
  }

  // Another shape than the model's in all but the vocabulary.
  std::filesystem::path WriteDraftModel(std::string_view vocab_size) {
    const std::string config = absl::StrReplaceAll(
        kConfig, {{"200", vocab_size}, {"256", "64"}, {"heads\": 4", "heads\": 2"}});
    return folder_.Write("draft/config.json", config).parent_path();
  }
};

class EitherDrafterTest : public SpeculatingEngineTest,
                          public testing::WithParamInterface<std::string_view> {
 protected:
  EitherDrafterTest() { options_.speculative_config = GetParam(); }

  EngineStats ExpectPlainResultsFromDrafts(bool on_gpu) {
    EngineStats stats = ExpectPlainResults(RepetitiveSubmits(), on_gpu);
    EXPECT_GT(Accepted(stats), 20);
    EXPECT_GT(stats.draft_tokens - Accepted(stats), 20);
    return stats;
  }
};

INSTANTIATE_TEST_SUITE_P(, EitherDrafterTest, testing::Values(kNgram, kDraftModel));

TEST_P(EitherDrafterTest, ChangesNoOutput) { ExpectPlainResultsFromDrafts(/*on_gpu=*/false); }

TEST_P(EitherDrafterTest, ChecksDraftsWithTheGraphsForDecoding) {
  const EngineStats stats = ExpectPlainResultsFromDrafts(/*on_gpu=*/true);
  EXPECT_EQ(gpu_.graph_launches, stats.steps - 1);  // All but that of the prompts.
  EXPECT_EQ(gpu_.synchronizations, 0);
}

TEST_P(EitherDrafterTest, SurvivesChunksPreemptionAndTheHostTier) {
  options_.kv_cache_tokens = 256;
  options_.max_num_batched_tokens = 13;
  options_.swap_space = 0.01;
  const EngineStats stats = ExpectPlainResultsFromDrafts(/*on_gpu=*/true);
  EXPECT_GT(stats.preemptions, 0);
  EXPECT_GT(stats.blocks_restored, 0);
}

TEST_P(EitherDrafterTest, HasRoomForDraftsWithOneSequenceAtATime) {
  options_.max_num_seqs = 1;
  ExpectPlainResultsFromDrafts(/*on_gpu=*/true);
  EXPECT_EQ(engine_->hello().max_num_seqs(), 1);
}

// The temperature and the biases drown the model: each token is 1 with chance 3/4 and otherwise 0,
// whatever came before. A drafter that swayed the draws would show in the runs of three.
TEST_P(EitherDrafterTest, SampledTokensKeepTheirDistribution) {
  constexpr float kTemperature = 40;
  constexpr double kChance = 0.75;
  constexpr int kRuns = 40;
  Client client(Start());
  std::array<int, 8> counts = {};
  for (int seed = 0; seed < 50; ++seed) {
    v1::Submit submit = MakeSubmit(seed, 0, 4, 3 * kRuns);
    v1::Sampler& sampler = *submit.mutable_sampler();
    sampler.set_seed(seed);
    sampler.set_temperature(kTemperature);
    sampler.set_top_k(2);
    (*sampler.mutable_logit_bias())[1] = 100;
    (*sampler.mutable_logit_bias())[0] = 100 - kTemperature * std::log(3.0F);
    const v1::SequenceOutput output = client.Run(submit);
    for (int start = 0; start < 3 * kRuns; start += 3) {
      const auto& tokens = output.token_ids();
      ++counts.at(4 * tokens[start] + 2 * tokens[start + 1] + tokens[start + 2]);
    }
  }
  double chi_square = 0;
  for (unsigned run = 0; run < counts.size(); ++run) {
    const int ones = std::popcount(run);
    const double expected = 50 * kRuns * std::pow(kChance, ones) * std::pow(1 - kChance, 3 - ones);
    chi_square += std::pow(counts[run] - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, 24.3);  // Seven degrees of freedom pass it once in a thousand.
  EXPECT_GT(Accepted(engine_->stats()), 1000);
}

TEST_F(SpeculatingEngineTest, ADraftModelSharesTheNoise) {
  options_.speculative_config = kDraftModel;
  v1::Submit submit = MakeSubmit(1, 1, 10, 200);
  submit.mutable_sampler()->set_temperature(50);
  Client client(Start());
  client.Run(submit);
  // Both draw almost evenly from 200 tokens, so with noise of its own it would hardly ever agree.
  EXPECT_GT(Accepted(engine_->stats()), engine_->stats().draft_tokens * 9 / 10);
  EXPECT_LT(engine_->stats().steps, 70);
}

TEST_F(SpeculatingEngineTest, ASequenceMayOutgrowTheDraftModelsContext) {
  options_.speculative_config = kDraftModel;
  folder_.Write("draft/config.json",
                absl::StrReplaceAll(kConfig, {{"256", "64"}, {"32768", "40"}}));
  EXPECT_GT(ExpectPlainResults(RepetitiveSubmits()).drafts, 0);
}

TEST_F(SpeculatingEngineTest, RefusesADraftModelOfAnotherVocabulary) {
  options_.speculative_config = kDraftModel;
  WriteDraftModel("300");
  EXPECT_THAT(Engine::Create(options_),
              StatusIs(absl::StatusCode::kInvalidArgument,
                       AllOf(HasSubstr("--speculative-config"), HasSubstr("300 tokens"))));
}

TEST(SpeculativeConfigTest, OneLookupLimitMovesTheOthersDefault) {
  const auto limits = [](std::string_view key) {
    const std::string text = absl::StrReplaceAll(kNgram, {{R"("prompt_lookup_min": 1)", key}});
    const SpeculativeOptions options = ParseSpeculativeConfig(text).value();
    return std::pair(options.prompt_lookup_min, options.prompt_lookup_max);
  };
  EXPECT_EQ(limits(R"("model": null)"), std::pair(3, 8));
  EXPECT_EQ(limits(R"("prompt_lookup_max": 2)"), std::pair(2, 2));
  EXPECT_EQ(limits(R"("prompt_lookup_min": 12)"), std::pair(12, 12));
}

TEST(SpeculativeConfigTest, NamesWhatIsWrong) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"ngram", "JSON"},
      {"[]", "object"},
      {"{}", "a method or a model"},
      {R"({"method": "eagle"})", "not eagle"},
      {R"({"method": "ngram"})", "num_speculative_tokens"},
      {R"({"method": "ngram", "num_speculative_tokens": 0})", "from 1 to 32"},
      {R"({"method": "ngram", "num_speculative_tokens": "5"})", "num_speculative_tokens"},
      {R"({"method": "ngram", "model": "m"})", "takes no model"},
      {R"({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2})", "more than"},
      {R"({"method": "draft_model"})", "needs a model"},
      {R"({"model": "m", "prompt_lookup_max": 2})", "for the method ngram"},
      {R"({"model": "m", "draft_tensor_parallel_size": 2})", "draft_tensor_parallel_size"},
  };
  for (const auto& [text, cause] : cases) {
    EXPECT_THAT(ParseSpeculativeConfig(text),
                StatusIs(absl::StatusCode::kInvalidArgument,
                         AllOf(HasSubstr("--speculative-config"), HasSubstr(cause))))
        << text;
  }
}

}  // namespace
}  // namespace baton
