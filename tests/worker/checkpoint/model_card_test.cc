#include "worker/checkpoint/model_card.h"

#include <filesystem>
#include <string>
#include <string_view>
#include <tuple>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/temp_dir.h"

namespace baton {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class ModelCardTest : public testing::Test {
 protected:
  ModelCardTest() { dir_.Write("config.json", "{}"); }

  v1::ModelCard Card(ModelCardOverrides overrides = {}) {
    overrides.vocab_size = 100;
    return ReadModelCard(dir_.path(), overrides).value();
  }

  TempDir dir_;
};

TEST_F(ModelCardTest, NeedsOnlyAConfig) {
  const v1::ModelCard card = Card({.name = "tiny", .max_model_len = 64});
  EXPECT_EQ(card.name(), "tiny");
  EXPECT_EQ(card.max_model_len(), 64);
  EXPECT_EQ(card.vocab_size(), 100);
  EXPECT_EQ(card.text().ByteSizeLong(), 0);
  EXPECT_EQ(card.default_sampling().ByteSizeLong(), 0);
  EXPECT_TRUE(card.eos_token_ids().empty());
}

TEST_F(ModelCardTest, TextAssetsNeedNoConfig) {
  std::filesystem::remove(dir_.path() / "config.json");
  dir_.Write("tokenizer.json", "\xEF\xBB\xBF[1]");
  dir_.Write("tokenizer_config.json", "[2]");
  dir_.Write("special_tokens_map.json", "[3]");
  const v1::TextAssets assets = ReadTextAssets(dir_.path()).value();
  EXPECT_EQ(assets.tokenizer_json(), "[1]");
  EXPECT_EQ(assets.tokenizer_config_json(), "[2]");
  EXPECT_EQ(assets.special_tokens_map_json(), "[3]");

  EXPECT_THAT(ReadModelCard(dir_.path(), {}).status().message(), HasSubstr("config.json"));
  EXPECT_THAT(ReadTextAssets(dir_.path() / "absent").status().message(), HasSubstr("absent"));
}

TEST_F(ModelCardTest, LooksForTheTemplateInOrder) {
  dir_.Write("chat_template.json", R"({"chat_template": "from json"})");
  EXPECT_EQ(Card().text().chat_template(), "from json");
  dir_.Write("chat_template.jinja", "\xEF\xBB\xBFin\r\njinja");
  EXPECT_EQ(Card().text().chat_template(), "in\njinja");
  // An override is also the way around a template file that cannot be read.
  dir_.Write("chat_template.jinja", "\xFF\xFE");
  EXPECT_EQ(Card({.chat_template = "override"}).text().chat_template(), "override");
}

TEST_F(ModelCardTest, JoinsTheEosTokensOfBothFiles) {
  dir_.Write("config.json", R"({"eos_token_id": 2.0})");
  EXPECT_THAT(Card().eos_token_ids(), ElementsAre(2));
  dir_.Write("generation_config.json", R"({"eos_token_id": [7, 0]})");
  EXPECT_THAT(Card().eos_token_ids(), ElementsAre(7, 0, 2));
  dir_.Write("generation_config.json", R"({"eos_token_id": [2, -1, 100]})");
  EXPECT_THAT(Card().eos_token_ids(), ElementsAre(2));
}

TEST_F(ModelCardTest, TakesSamplingDefaults) {
  dir_.Write("generation_config.json",
             "\xEF\xBB\xBF{\r\n"
             R"("do_sample": false, "temperature": 0.5, "top_k": 20.0, "top_p": 0.75,
                "min_p": 0.125, "repetition_penalty": 1.25, "max_new_tokens": 9, "max_length": 5})");
  const v1::SamplingParams params = Card().default_sampling();
  EXPECT_EQ(params.temperature(), 0.5);
  EXPECT_EQ(params.top_k(), 20);
  EXPECT_EQ(params.top_p(), 0.75);
  EXPECT_EQ(params.min_p(), 0.125);
  EXPECT_EQ(params.repetition_penalty(), 1.25);
  EXPECT_EQ(params.max_tokens(), 9);
}

TEST_F(ModelCardTest, KeepsEdgeValuesAndLeavesNullUnset) {
  dir_.Write("generation_config.json", R"({"temperature": null, "top_k": -1, "top_p": 0})");
  const v1::SamplingParams params = Card().default_sampling();
  EXPECT_FALSE(params.has_temperature());
  EXPECT_EQ(params.top_k(), -1);
  EXPECT_TRUE(params.has_top_p());
}

TEST_F(ModelCardTest, KeepsTheBadWordsThatAreOneToken) {
  dir_.Write("generation_config.json", R"({"bad_words_ids": [[3], [4, 5], [-1], 6, ["x"], [7]]})");
  EXPECT_THAT(Card().bad_token_ids(), testing::ElementsAre(3, 7));
}

TEST_F(ModelCardTest, NamesTheFileAndTheFault) {
  const std::tuple<std::string_view, std::string_view, std::string_view> cases[] = {
      {"config.json", "[]", "must hold a JSON object"},
      {"generation_config.json", "", "is not valid JSON"},
      {"generation_config.json", R"({"eos_token_id": ["</s>"]})", "eos_token_id must be an"},
      {"generation_config.json", R"({"temperature": -1})", "temperature must be at least 0"},
      {"generation_config.json", R"({"top_p": 95})", "top_p must be from 0 to 1"},
      {"generation_config.json", R"({"top_k": -2})", "top_k must be at least -1"},
      {"generation_config.json", R"({"repetition_penalty": 0})", "must be above 0"},
      {"generation_config.json", R"({"max_new_tokens": 0})", "max_new_tokens must be"},
      {"chat_template.json", R"({"chat_template": 1})", "chat_template must be a string"},
      {"chat_template.jinja", "\xFF\xFE{", "is UTF-16"},
      {"tokenizer.json", "", "is empty"},
      {"tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"tokenizer.model", "pieces", "but no tokenizer.json"},
  };
  for (const auto& [file, contents, error] : cases) {
    const TempDir dir;
    dir.Write("config.json", "{}");
    dir.Write(file, contents);
    EXPECT_THAT(ReadModelCard(dir.path(), {}).status().message(),
                AllOf(HasSubstr(file), HasSubstr(error)));
  }
}

}  // namespace
}  // namespace baton
