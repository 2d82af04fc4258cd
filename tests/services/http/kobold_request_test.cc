// The translation from KoboldAI's JSON onto the messages of inference.proto.
#include "services/http/kobold_request.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "proto/json.h"
#include "router/served_model.h"
#include "tests/router/test_models.h"

namespace baton {
namespace {

using ::absl_testing::IsOkAndHolds;
using ::absl_testing::StatusIs;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Of equal keys the last wins, so `fields` can also replace the required ones.
absl::StatusOr<KoboldCall> Parse(std::string_view fields, bool stream = false) {
  const std::string_view required = R"({"prompt":"Hi","max_context_length":50,"max_length":10,)";
  const Json body = ParseJson(absl::StrCat(required, fields, "}"), "the test's body").value();
  return ParseKoboldCall(JsonField(body), stream);
}

// `expected` is merged into the defaults.
void ExpectSampling(std::string_view fields, const std::string& expected) {
  auto sampling = ParseMessage<v1::SamplingParams>(
      "temperature: 1 top_k: 0 top_p: 1 min_p: 0 repetition_penalty: 1 max_tokens: 10");
  sampling.MergeFrom(ParseMessage<v1::SamplingParams>(expected));
  EXPECT_EQ(absl::StrCat(Parse(fields).value().request.sampling()), absl::StrCat(sampling));
}

std::string OrderOf(std::string_view fields) {
  return absl::StrJoin(Parse(fields).value().request.sampling().sampler_priority(), " ");
}

auto Invalid(const std::string& cause) {
  return StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(cause));
}

TEST(KoboldRequestTest, ReadsEverySamplingField) {
  ExpectSampling(
      R"("n":2, "rep_pen":1.25, "temperature":0.75, "top_k":40, "top_p":0.5, "top_a":0.125,
      "min_p":0.0625, "tfs":0.875, "typical":0.375, "eps_cutoff":3, "eta_cutoff":2500,
      "dynatemp_range":0.25, "dynatemp_exponent":2, "smoothing_factor":0.3, "smoothing_curve":1.5,
      "xtc_threshold":0.2, "xtc_probability":0.6, "sampler_seed":5000000000, "nsigma":3,
      "stop_sequence":["You:"], "singleline":true, "include_stop_str_in_output":true,
      "mirostat":2, "mirostat_tau":5, "mirostat_eta":0.1, "presence_penalty":0.7,
      "bypass_eos":true, "logit_bias":{"7":-1}, "dry_multiplier":0.8, "dry_base":1.9,
      "dry_allowed_length":4, "dry_penalty_last_n":99, "dry_sequence_breakers":["*"])",
      R"pb(
        n: 2
        repetition_penalty: 1.25
        temperature: 0.75
        top_k: 40
        top_p: 0.5
        top_a: 0.125
        min_p: 0.0625
        tfs: 0.875
        typical_p: 0.375
        epsilon_cutoff: 0.0003
        eta_cutoff: 0.25
        dynatemp_min: 0.5
        dynatemp_max: 1
        dynatemp_exponent: 2
        smoothing_factor: 0.3
        smoothing_curve: 1.5
        xtc_threshold: 0.2
        xtc_probability: 0.6
        seed: 5000000000
        nsigma: 3
        stop: [ "You:", "\n" ]
        include_stop_str_in_output: true
        mirostat_mode: 2
        mirostat_tau: 5
        mirostat_eta: 0.1
        presence_penalty: 0.7
        ignore_eos: true
        logit_bias { key: 7 value: -1 }
        dry_multiplier: 0.8
        dry_base: 1.9
        dry_allowed_length: 4
        dry_range: 99
        dry_sequence_breakers { values: "*" }
      )pb");
}

TEST(KoboldRequestTest, FieldsThatAskForNothingLeaveTheDefaults) {
  ExpectSampling(R"("top_p":null, "unknown":[1], "quiet":true, "use_story":false, "grammar":"",
                 "banned_tokens":[], "frmtrmblln":false, "sampler_order":[], "logit_bias":{})",
                 "");
}

TEST(KoboldRequestTest, GreedyHasOneChoiceAndNoFilters) {
  ExpectSampling(R"("temperature":0, "n":3, "top_k":5, "top_p":0.5, "dynatemp_range":1)",
                 "temperature: 0 n: 1");
}

TEST(KoboldRequestTest, DynamicTemperatureIsNeverNegative) {
  ExpectSampling(R"("dynatemp_range":1.5)", "dynatemp_min: 0 dynatemp_max: 2.5");
}

TEST(KoboldRequestTest, SamplerOrderBecomesAllFourteenStages) {
  EXPECT_EQ(OrderOf(R"("sampler_order":[6,0,1,3,4,2,5], "top_p":0.9)"),
            "dry penalties no_repeat_ngram top_a tfs eta_cutoff epsilon_cutoff typical_p "
            "top_p_top_k min_p temperature top_nsigma quadratic xtc");
  EXPECT_EQ(OrderOf(R"("sampler_order":[5,0,1,2,3,4,6])"),
            "temperature top_nsigma quadratic top_p_top_k top_a min_p tfs eta_cutoff "
            "epsilon_cutoff typical_p dry penalties no_repeat_ngram xtc");
  EXPECT_EQ(OrderOf(R"("sampler_order":[0,1,2,3,4,5])"),
            OrderOf(R"("sampler_order":[6,0,1,2,3,4,5])"));
}

TEST(KoboldRequestTest, ErrorsNameTheField) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("prompt":null)", "prompt is required"},
      {R"("max_length":null)", "max_length is required"},
      {R"("max_context_length":null)", "max_context_length is required"},
      {R"("max_length":51)", "max_length must be between 1 and max_context_length, which is 50"},
      {R"("max_length":0)", "max_length must be between"},
      {R"("rep_pen":"1")", "rep_pen must be"},
      {R"("typical":1e39)", "typical is too large"},
      {R"("top_k":1.5)", "top_k must be"},
      {R"("bypass_eos":1)", "bypass_eos must be"},
      {R"("eps_cutoff":-1)", "eps_cutoff must be between 0 and 10000"},
      {R"("eta_cutoff":10001)", "eta_cutoff must be between 0 and 10000"},
      {R"("dynatemp_range":-1)", "dynatemp_range must be at least 0"},
      {R"("stop_sequence":["a",1])", "stop_sequence[1] must be"},
      {R"("logit_bias":{"a":1})", "not keyed by a token id"},
      {R"("sampler_order":[0,1,2,3,4,5,5])", "sampler_order must have each"},
      {R"("sampler_order":[6,0,1,2,3,4,5,7])", "sampler_order must have each"},
      {R"("grammar":1)", "grammar must be"},
      {R"("images":["AA=="])", "images is not supported"},
      {R"("frmtrmspch":true)", "frmtrmspch is not supported"},
      {R"("genkey":")" + std::string(257, 'k') + '"', "genkey has 257 bytes"},
  };
  for (const auto& [fields, cause] : cases) {
    EXPECT_THAT(Parse(fields).status(), Invalid(cause)) << fields;
  }
  EXPECT_THAT(Parse(R"("n":2)", /*stream=*/true).status(), Invalid("n must be 1 in a stream"));
}

TEST(KoboldRequestTest, TheBudgetIsWhatTheSmallerContextLeaves) {
  const KoboldCall call = Parse(R"("max_length":10)").value();
  EXPECT_THAT(PromptBudget(call, 100), IsOkAndHolds(40));
  EXPECT_THAT(PromptBudget(call, 30), IsOkAndHolds(20));
  EXPECT_THAT(PromptBudget(call, 10), Invalid("max_length is 10"));
  EXPECT_THAT(PromptBudget(Parse(R"("max_length":50)").value(), 100), IsOkAndHolds(1));
}

TEST(KoboldRequestTest, CutsTheMiddleOfAPrompt) {
  using Ids = std::vector<int32_t>;
  const Ids text = {0, 1, 2, 3, 4, 5};
  EXPECT_THAT(CutPrompt({}, text, Ids{0}, 6), IsOkAndHolds(text));
  EXPECT_THAT(CutPrompt({}, text, Ids{}, 3), IsOkAndHolds(ElementsAre(3, 4, 5)));
  EXPECT_THAT(CutPrompt({}, text, Ids{0}, 3), IsOkAndHolds(ElementsAre(0, 4, 5)));
  EXPECT_THAT(CutPrompt({}, text, Ids{0}, 1), IsOkAndHolds(ElementsAre(5)));
  // The tokenizer ends each text with 5.
  const Ids memory = {0, 1, 2, 5};
  const KoboldCall call{.memory = "ab"};
  EXPECT_THAT(CutPrompt(call, text, memory, 5), IsOkAndHolds(ElementsAre(0, 1, 2, 4, 5)));
  EXPECT_THAT(CutPrompt(call, text, memory, 3), Invalid("memory has 4 tokens"));
}

TEST(KoboldRequestTest, DefaultBadWordsAreTheConfigsOrElseBracketsAndEnds) {
  v1::ModelCard card = ByteModelCard();
  EXPECT_THAT(DefaultBadWords(*ServedModel::Load(card).value()),
              ElementsAre('[', ']', kByteModelEos));

  card.mutable_text()->set_tokenizer_json(R"({
    "added_tokens": [{"id": 0, "content": "[PAD]", "special": true, "normalized": false},
                     {"id": 1, "content": "[INST]", "special": true, "normalized": false}],
    "decoder": {"type": "Fuse"},
    "model": {"type": "BPE", "merges": [],
              "vocab": {"[PAD]": 0, "[INST]": 1, "a": 2, "a]": 3, "(": 4}}})");
  card.mutable_text()->set_tokenizer_config_json(R"({"pad_token": "[PAD]"})");
  EXPECT_THAT(DefaultBadWords(*ServedModel::Load(card).value()), ElementsAre(1, 3, kByteModelEos));

  card.add_bad_token_ids(4);
  EXPECT_THAT(DefaultBadWords(*ServedModel::Load(card).value()), ElementsAre(4));
}

}  // namespace
}  // namespace baton
