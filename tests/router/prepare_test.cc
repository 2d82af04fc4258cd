#include "router/prepare.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/router/test_models.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

auto IsInvalid(const std::string& cause) {
  return StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(cause));
}

template <typename Request>
absl::StatusOr<v1::Submit> Prepare(const Request& request, const v1::ModelCard& card,
                                   bool escape_special_tokens = false) {
  ABSL_ASSIGN_OR_RETURN(const auto model, ServedModel::Load(card));
  ABSL_ASSIGN_OR_RETURN(const PreparedRequest prepared,
                        Preparer(*model, escape_special_tokens).Prepare(request, Delivery::kWhole));
  return prepared.prompts.front().job.submit;
}

absl::StatusOr<v1::Submit> Generate(const std::string& request,
                                    const v1::ModelCard& card = ByteModelCard()) {
  return Prepare(ParseMessage<v1::GenerateRequest>(request), card);
}

absl::StatusOr<v1::Submit> Sample(const std::string& sampling,
                                  const v1::ModelCard& card = ByteModelCard()) {
  return Generate("text: 'aaaa' sampling {" + sampling + "}", card);
}

std::string Repeat(const std::string& text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

TEST(PrepareTest, RefusesBadSamplingByName) {
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases = {
      {"temperature", {"-0.1", "nan", "inf"}},
      {"top_k", {"-2"}},
      {"top_p", {"-0.1", "1.1", "nan"}},
      {"min_p", {"-0.1", "1.1", "nan"}},
      {"repetition_penalty", {"0", "-1", "1e-30", "nan", "inf"}},
      {"frequency_penalty", {"-2.1", "2.1", "nan"}},
      {"presence_penalty", {"-2.1", "2.1", "nan"}},
      {"n", {"0", "-1", "129"}},
      {"max_tokens", {"0", "-1"}},
      {"logprobs", {"-1", "21"}},
      {"prompt_logprobs", {"-1", "21"}},
      {"best_of", {"0", "129", "2 n: 3"}},
      {"truncate_prompt_tokens", {"0", "-2"}},
      {"length_penalty", {"2", "nan use_beam_search: true", "11 use_beam_search: true"}},
      {"early_stopping", {"true"}},
      {"use_beam_search", {"true n: 20", "true best_of: 19 stop_token_ids: 1"}},
      {"temperature", {"0.5 use_beam_search: true"}},
      {"top_p", {"0 use_beam_search: true"}},
      {"min_tokens", {"1 use_beam_search: true"}},
      {"logit_bias", {"{key: 1 value: 1} use_beam_search: true"}},
      {"logit_bias", {"{key: 300}", "{key: -1}", "{key: 1 value: 101}", "{key: 1 value: nan}"}},
      {"stop_token_ids", {"300", "-1", "[" + Repeat("1,", 1024) + "1]"}},
      {"stop", {"''", "'" + Repeat("x", 1025) + "'", "[" + Repeat("'x',", 64) + "'x']"}},
  };
  for (const auto& [field, values] : cases) {
    for (const std::string& value : values) {
      EXPECT_THAT(Sample(absl::StrCat(field, ": ", value)),
                  StatusIs(absl::StatusCode::kInvalidArgument, testing::StartsWith(field)))
          << field << ": " << value;
    }
  }
}

TEST(PrepareTest, AcceptsTheEndsOfEveryRange) {
  for (const char* sampling :
       {"temperature: 0", "temperature: 3e38", "top_p: 0", "top_p: 1", "min_p: 0", "min_p: 1",
        "frequency_penalty: -2", "presence_penalty: 2", "repetition_penalty: 0.001", "n: 128",
        "max_tokens: 1", "logprobs: 0", "logprobs: 20", "logit_bias {key: 299 value: -100}"}) {
    ABSL_EXPECT_OK(Sample(sampling)) << sampling;
  }
}

TEST(PrepareTest, LimitsTheNumberOfBiases) {
  v1::ModelCard card = ByteModelCard();
  card.set_vocab_size(2000);
  auto request = ParseMessage<v1::GenerateRequest>("text: 'a'");
  for (int id = 0; id < 1024; ++id) (*request.mutable_sampling()->mutable_logit_bias())[id] = 1;
  EXPECT_EQ(Prepare(request, card)->sampler().logit_bias_size(), 1024);
  (*request.mutable_sampling()->mutable_logit_bias())[1024] = 1;
  EXPECT_THAT(Prepare(request, card), IsInvalid("logit_bias has 1025"));
}

TEST(PrepareTest, RefusesBadPrompts) {
  EXPECT_THAT(Generate(""), IsInvalid("empty"));
  EXPECT_THAT(Generate("text: ''"), IsInvalid("empty"));
  EXPECT_THAT(Generate("tokens {}"), IsInvalid("empty"));
  EXPECT_THAT(Generate("tokens { ids: [1, 300] }"), IsInvalid("prompt has token id 300"));
  EXPECT_THAT(Generate("tokens { ids: -1 }"), IsInvalid("prompt has token id -1"));
  EXPECT_THAT(Generate("text: 'a' cache_salt: '" + Repeat("x", 1025) + "'"),
              IsInvalid("cache_salt"));
  EXPECT_THAT(Generate("text: 'a' scheduling { user: '" + Repeat("x", 257) + "' }"),
              IsInvalid("user has 257 bytes"));
  EXPECT_THAT(Generate("text: '" + Repeat("x", 64) + "'"), IsInvalid("has 64 tokens"));
  EXPECT_THAT(Generate("text: '" + Repeat("x", 70) + "'"),
              AllOf(IsInvalid("has 70 tokens"), IsInvalid("is 64 tokens")));

  v1::ModelCard narrow = ByteModelCard();
  narrow.set_vocab_size('b');
  EXPECT_THAT(Generate("text: 'ab'", narrow), IsInvalid("prompt has token id 98"));
}

TEST(PrepareTest, RefusesAHugePromptFromItsStartAlone) {
  v1::GenerateRequest request;
  // Three bytes each, so that the cut falls inside one.
  request.set_text(Repeat("€", 1'000'000));
  EXPECT_THAT(Prepare(request, ByteModelCard()),
              AllOf(IsInvalid("262143 tokens in just the first"), IsInvalid("is 64 tokens")));
}

TEST(PrepareTest, LimitsChoicesTimesPromptButNotALongPromptThatFits) {
  v1::ModelCard card = ByteModelCard();
  card.set_max_model_len(1 << 20);
  v1::GenerateRequest request;
  request.set_text(std::string(1 << 19, 'x'));
  EXPECT_EQ(Prepare(request, card)->num_prompt_tokens(), 1 << 19);
  request.mutable_sampling()->set_n(33);
  EXPECT_THAT(Prepare(request, card), IsInvalid("n must be at most 32"));
}

TEST(PrepareTest, BeamSearchTakesSamplersThatAskForNothing) {
  ABSL_EXPECT_OK(Sample("use_beam_search: true n: 19 temperature: 0 top_p: 1 top_k: -1 min_p: 0"));
  ABSL_EXPECT_OK(Sample("best_of: 1 n: 3 length_penalty: 1"));
}

TEST(PrepareTest, NamesThePromptAtFaultAndLimitsABatch) {
  const auto batch = [](int count) {
    return "batch {" + Repeat("prompts {text: 'a'}", count) + "}";
  };
  EXPECT_THAT(Generate(batch(0)), IsInvalid("no prompts"));
  EXPECT_THAT(Generate("batch { prompts { text: 'a' } prompts {} }"),
              IsInvalid("prompt[1]: the prompt is empty"));
  ABSL_EXPECT_OK(Generate(batch(512) + "sampling { n: 2 }"));
  EXPECT_THAT(Generate(batch(513) + "sampling { best_of: 2 }"),
              IsInvalid("prompts times best_of must be at most 1024, not 1026"));

  auto request = ParseMessage<v1::GenerateRequest>(batch(1024));
  for (int i = 0; i < 40'000; ++i) request.mutable_sampling()->add_custom_token_bans(1);
  EXPECT_THAT(Prepare(request, ByteModelCard()), IsInvalid("such long lists"));
}

TEST(PrepareTest, LimitsPromptLogprobs) {
  v1::ModelCard card = ByteModelCard();
  card.set_max_model_len(1 << 20);
  auto request = ParseMessage<v1::GenerateRequest>("sampling { prompt_logprobs: 15 n: 128 }");
  request.set_text(std::string(1024, 'x'));
  EXPECT_EQ(Prepare(request, card)->sampler().prompt_logprobs(), 15);
  request.mutable_text()->push_back('x');
  EXPECT_THAT(Prepare(request, card), IsInvalid("asks for 2099200 log-probabilities"));
}

TEST(PrepareTest, TruncationKeepsTheEndOfAnyPrompt) {
  const auto truncate = [](const std::string& sampling) {
    return Generate("text: '" + Repeat("x", 300'000) + "yz' sampling {" + sampling + "}").value();
  };
  EXPECT_THAT(truncate("truncate_prompt_tokens: 3").token_ids(), ElementsAre('x', 'y', 'z'));
  EXPECT_EQ(truncate("truncate_prompt_tokens: -1").num_prompt_tokens(), 63);
  const v1::Submit with_room = truncate("truncate_prompt_tokens: -1 max_tokens: 10");
  EXPECT_EQ(with_room.num_prompt_tokens(), 54);
  EXPECT_EQ(with_room.max_tokens(), 10);
  EXPECT_EQ(Sample("truncate_prompt_tokens: 1000")->num_prompt_tokens(), 4);
}

TEST(PrepareTest, LimitsWhatIsDetokenized) {
  v1::DetokenizeRequest request;
  for (int i = 0; i <= kMaxDetokenizedTokens; ++i) request.add_token_ids('a');
  const auto model = ServedModel::Load(ByteModelCard()).value();
  EXPECT_THAT(Preparer(*model, false).Answer(request), IsInvalid("token_ids has 1048577"));
}

TEST(PrepareTest, CutsMaxTokensToTheContext) {
  EXPECT_EQ(Sample("")->max_tokens(), 60);
  EXPECT_EQ(Sample("max_tokens: 5")->max_tokens(), 5);
  EXPECT_EQ(Sample("max_tokens: 2147483647")->max_tokens(), 60);
  EXPECT_EQ(Generate("text: '" + Repeat("x", 63) + "'")->max_tokens(), 1);
}

TEST(PrepareTest, TakesDefaultsFromTheModelAndThenFromTheApi) {
  v1::ModelCard card = ByteModelCard();
  *card.mutable_default_sampling() =
      ParseMessage<v1::SamplingParams>("temperature: 0.5 top_k: 20 top_p: 0.25");
  const v1::Sampler sampler = Sample("top_k: 0 top_p: 0", card)->sampler();
  EXPECT_EQ(sampler.temperature(), 0.5);
  EXPECT_EQ(sampler.top_k(), 0);
  EXPECT_EQ(sampler.top_p(), 0);
  EXPECT_EQ(sampler.repetition_penalty(), 1);
  EXPECT_FALSE(sampler.has_logprobs());
  EXPECT_EQ(Sample("", card)->sampler().top_k(), 20);
  EXPECT_EQ(Sample("")->sampler().temperature(), 1);
  EXPECT_EQ(Sample("")->sampler().top_p(), 1);

  card.mutable_default_sampling()->set_top_k(-1);
  EXPECT_EQ(Sample("", card)->sampler().top_k(), 0);
  card.mutable_default_sampling()->set_top_p(0);
  EXPECT_EQ(Sample("", card)->sampler().top_p(), 0);
  card.mutable_default_sampling()->set_top_p(2);
  EXPECT_THAT(ServedModel::Load(card), IsInvalid("generation_config.json: top_p"));
}

TEST(PrepareTest, NormalizesTheSampler) {
  EXPECT_EQ(Sample("temperature: 1e-9")->sampler().temperature(), 0);
  EXPECT_EQ(Sample("temperature: 1e-4")->sampler().temperature(), 1e-4F);
  EXPECT_EQ(Sample("top_k: -1")->sampler().top_k(), 0);
  EXPECT_EQ(Sample("top_k: 1000000")->sampler().top_k(), 0);
  EXPECT_TRUE(Sample("logprobs: 0")->sampler().has_logprobs());
}

TEST(PrepareTest, DrawsAFreshSeedUnlessGivenOne) {
  EXPECT_EQ(Sample("seed: 0")->sampler().seed(), 0);
  EXPECT_EQ(Sample("seed: 7")->sampler().seed(), 7);
  EXPECT_NE(Sample("")->sampler().seed(), Sample("")->sampler().seed());
  EXPECT_NE(Sample("seed: -1")->sampler().seed(), Sample("seed: -1")->sampler().seed());
}

TEST(PrepareTest, IgnoreEosLiftsEveryEndTokenButNotTheCallers) {
  EXPECT_THAT(Sample("stop_token_ids: 5", BosModelCard())->stop_token_ids(),
              UnorderedElementsAre(1, 9, 5));
  EXPECT_THAT(Sample("stop_token_ids: 9 ignore_eos: true", BosModelCard())->stop_token_ids(),
              ElementsAre(9));
}

TEST(PrepareTest, AddsBosOnce) {
  EXPECT_THAT(Generate("text: 'a'", BosModelCard())->token_ids(), ElementsAre(0, 2));
  EXPECT_THAT(Generate("text: 'a' add_special_tokens: false", BosModelCard())->token_ids(),
              ElementsAre(2));
  const auto chat =
      ParseMessage<v1::ChatRequest>("conversation { messages { role: 'user' content: 'a' } }");
  EXPECT_THAT(Prepare(chat, BosModelCard())->token_ids(), ElementsAre(0, 2, 1));
}

TEST(PrepareTest, KeepsTypedSpecialTokensPlainOnlyWhenAsked) {
  const auto chat =
      ParseMessage<v1::ChatRequest>("conversation { messages { role: 'user' content: '</s>' } }");
  EXPECT_THAT(Prepare(chat, BosModelCard())->token_ids(), ElementsAre(0, 1, 1));
  EXPECT_THAT(Prepare(chat, BosModelCard(), /*escape_special_tokens=*/true)->token_ids(),
              ElementsAre(0, 3, 4, 5, 6, 1));
}

TEST(PrepareTest, ABrokenTemplateFailsOnlyChats) {
  v1::ModelCard card = ByteModelCard();
  card.mutable_text()->set_chat_template("{% if %}");
  ABSL_EXPECT_OK(Sample("", card));
  const auto chat = ParseMessage<v1::ChatRequest>("conversation { messages { role: 'user' } }");
  EXPECT_THAT(Prepare(chat, card), IsInvalid("cannot chat"));
}

}  // namespace
}  // namespace baton
