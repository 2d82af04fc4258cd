// What `tokenizers` cannot vouch for: errors, plain ranges and streaming. Equality with it is the
// job of tokenizer_parity_test.py.

#include "router/text/tokenizer.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "baton/v1/worker.pb.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "proto/json.h"
#include "router/text/detokenizer.h"

namespace baton {
namespace {

using ::absl_testing::IsOkAndHolds;
using ::absl_testing::StatusIs;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;

enum Id : int32_t { kUnk, kBos, kEos, kSpace, kA, kB, kSpaceA, kC3, kA9, kLess, kS, kMore, kLessS };
constexpr int32_t kThink = 13;

// In the style of Llama 2. Its merges can spell "<s>".
constexpr std::string_view kSentencePiece = R"({
  "added_tokens": [{"content": "<s>", "special": true}, {"content": "</s>", "special": true},
                   {"content": "<think>", "normalized": false}],
  "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first",
                    "split": false},
  "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
                     "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
  "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": true,
            "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "b": 5, "▁a": 6, "<0xC3>": 7,
                      "<0xA9>": 8, "<": 9, "s": 10, ">": 11, "<s": 12},
            "merges": ["▁ a", "< s", "<s >"]}})";

// kSentencePiece with a JSON merge patch applied.
absl::StatusOr<std::unique_ptr<Tokenizer>> Load(std::string_view patch = "{}",
                                                std::string_view config = "") {
  Json file = ParseJson(kSentencePiece, "file").value();
  file.merge_patch(ParseJson(patch, "patch").value());
  v1::TextAssets assets;
  assets.set_tokenizer_json(DumpJson(file));
  assets.set_tokenizer_config_json(config);
  return Tokenizer::Create(assets);
}

std::unique_ptr<Tokenizer> Bytes() { return Tokenizer::Create(v1::TextAssets()).value(); }

std::vector<int32_t> EncodePlain(const Tokenizer& tokenizer, std::string_view text,
                                 const std::vector<std::pair<size_t, size_t>>& ranges) {
  return tokenizer.Encode(text, {.add_special_tokens = false, .plain_ranges = ranges}).value();
}

// Each token's text, and then that of Finish.
std::vector<std::string> Deltas(Detokenizer detokenizer, const std::vector<int32_t>& ids) {
  std::vector<std::string> deltas;
  deltas.reserve(ids.size() + 1);
  for (const int32_t id : ids) deltas.push_back(detokenizer.Push(id));
  deltas.push_back(detokenizer.Finish());
  return deltas;
}

TEST(TokenizerTest, WithoutFilesTheVocabularyIsTheBytes) {
  const auto tokenizer = Bytes();
  EXPECT_EQ(tokenizer->vocab_size(), 256);
  EXPECT_FALSE(tokenizer->eos_token_id().has_value());
  EXPECT_THAT(tokenizer->Encode("a é"), IsOkAndHolds(ElementsAre('a', ' ', 0xC3, 0xA9)));
  EXPECT_EQ(tokenizer->Decode(std::vector{0xC3, 256, -1, 0xA9, 128000}), "é");
}

TEST(TokenizerTest, AddsBosOnlyOnRequest) {
  const auto tokenizer = Load().value();
  EXPECT_THAT(tokenizer->Encode("a"), IsOkAndHolds(ElementsAre(kBos, kSpaceA)));
  EXPECT_THAT(tokenizer->Encode("<s>a", {.add_special_tokens = false}),
              IsOkAndHolds(ElementsAre(kBos, kA)));
}

TEST(TokenizerTest, DescribesItsTokens) {
  const auto tokenizer =
      Load("{}", "\xEF\xBB\xBF{\"eos_token\": {\"content\": \"</s>\"},\r\n\"pad_token\": null}")
          .value();
  EXPECT_THAT(tokenizer->named_special_tokens(), ElementsAre(Pair("eos_token", "</s>")));
  EXPECT_EQ(tokenizer->eos_token_id(), kEos);
  EXPECT_EQ(tokenizer->vocab_size(), kThink + 1);
  EXPECT_EQ(tokenizer->TokenBytes(kSpaceA), " a");
  EXPECT_EQ(tokenizer->TokenBytes(kC3), "\xC3");
  EXPECT_EQ(tokenizer->TokenBytes(99), "");
  EXPECT_TRUE(tokenizer->IsSpecial(kBos));
  EXPECT_FALSE(tokenizer->IsSpecial(kThink));
  EXPECT_FALSE(tokenizer->IsSpecial(-1));
  EXPECT_THAT(tokenizer->FindSpecialTokens("a</s><think><s>"),
              ElementsAre(TokenOccurrence{1, 5, kEos}, TokenOccurrence{12, 15, kBos}));
}

TEST(TokenizerTest, RefusesInvalidUtf8) {
  const auto tokenizer = Bytes();
  for (const char* tail : {"\x80", "\xC3", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_THAT(tokenizer->Encode(absl::StrCat("é", tail)),
                StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("UTF-8 at byte 2")));
  }
}

TEST(TokenizerTest, RefusesByNameWhatItCannotHonour) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"({"model": {"type": "Unigram"}})", R"(model: type "Unigram" is not supported)"},
      {R"({"model": {"type": null, "merges": null, "max_input_chars_per_word": 9}})", "WordPiece"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"merges": ["a b"]}})", R"(merges[0] needs "ab")"},
      {R"({"model": {"merges": [["a"]]}})", "merges[0] is not a pair"},
      {R"({"model": {"vocab": {"a": 2000000000}}})", R"(the id of "a")"},
      {R"({"model": {"vocab": {"a": 5}}})", "two pieces have the id 5"},
      {R"({"model": {"vocab": []}})", "vocab must be"},
      {R"({"model": {"unk_token": "?", "byte_fallback": false}})", R"(unk_token "?")"},
      {R"({"model": null})", "model is missing"},
      {R"({"normalizer": {"type": "Precompiled"}})", R"(normalizer: type "Precompiled")"},
      {R"({"pre_tokenizer": {"type": "UnicodeScripts"}})", "UnicodeScripts"},
      {R"({"pre_tokenizer": {"prepend_scheme": "last"}})", R"(prepend_scheme "last")"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}}})", "parenthesis"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "\\h"}}})", "\\h is not"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "a{2}+"}}})", "counted repeat"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
      {R"({"post_processor": {"special_tokens": {"<s>": {"ids": [99]}}}})", "the id 99"},
      {R"({"decoder": {"type": "CTC"}})", R"(decoder: type "CTC")"},
      {R"({"decoder": {"decoders": [{"type": "Fuse"}, {"type": "ByteFallback"}]}})", "this place"},
      {R"({"added_tokens": [{"content": "x", "lstrip": "no"}]})", "lstrip must be true or false"},
  };
  for (const auto& [patch, cause] : cases) {
    const absl::Status status = Load(patch).status();
    EXPECT_THAT(status, StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(cause))) << patch;
    EXPECT_TRUE(status.message().starts_with("tokenizer.json: ")) << status;
  }
  EXPECT_THAT(Load("{}", R"({"eos_token": 2})").status().message(),
              HasSubstr("tokenizer_config.json: eos_token must be a string"));
  EXPECT_THAT(Load("{}", R"({"eos_token": )").status().message(),
              HasSubstr("tokenizer_config.json is not valid JSON"));
}

TEST(TokenizerTest, AGroupRepeatedPastTheJitStackStillMatches) {
  const auto tokenizer = Load(R"({"pre_tokenizer": {"type": "Split", "behavior": "Removed",
                                                    "pattern": {"Regex": "(?:ab|ba)+"}}})")
                             .value();
  std::string text;
  for (int i = 0; i < 50'000; ++i) text += "ab";
  EXPECT_THAT(tokenizer->Encode(text + "s"), IsOkAndHolds(ElementsAre(kBos, kS)));
}

TEST(PlainRangesTest, OnlySpecialTokensOutsideThemCount) {
  const auto tokenizer = Load().value();
  // Not even the merge of "<s" and ">" may make the token.
  EXPECT_THAT(EncodePlain(*tokenizer, "<s><s><s>", {{3, 6}}),
              ElementsAre(kBos, kLessS, kMore, kBos));
  // One typed byte is enough, and an empty range has none.
  EXPECT_THAT(EncodePlain(*tokenizer, "<s><s>", {{5, 99}, {1, 1}}),
              ElementsAre(kBos, kLessS, kMore));
  EXPECT_THAT(EncodePlain(*tokenizer, "<think>", {{0, 7}}), ElementsAre(kThink));
}

TEST(PlainRangesTest, TheyFollowTheTextThroughTheNormalizer) {
  const auto tokenizer = Load(R"({
      "added_tokens": [{"content": "<s>", "special": true, "normalized": true}],
      "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]},
      "pre_tokenizer": null})")
                             .value();
  // The typed marker is in full-width characters, three bytes each.
  constexpr std::string_view kText = "<s>＜Ｓ＞<s>";
  EXPECT_THAT(EncodePlain(*tokenizer, kText, {}), ElementsAre(kBos, kBos, kBos));
  EXPECT_THAT(EncodePlain(*tokenizer, kText, {{3, 12}}), ElementsAre(kBos, kLessS, kMore, kBos));
}

TEST(DetokenizerTest, HoldsBytesUntilTheCharacterIsWhole) {
  const auto tokenizer = Bytes();
  const Detokenizer fresh(*tokenizer, /*skip_special_tokens=*/true);
  EXPECT_THAT(Deltas(fresh, {0xF0, 0x9F, 0x98, 0x80}), ElementsAre("", "", "", "😀", ""));
  EXPECT_THAT(Deltas(fresh, {'a', 0xF0, 0x9F}), ElementsAre("a", "", "", "\uFFFD"));
  EXPECT_THAT(Deltas(fresh, {0xF0, 0x9F, 'a', 0x80}), ElementsAre("", "", "\uFFFDa", "\uFFFD", ""));
}

// `tokenizers` replaces the whole run of byte pieces, which a stream cannot take back.
TEST(DetokenizerTest, ABrokenCharacterSparesTheWholeOneBeforeIt) {
  const auto tokenizer = Load().value();
  EXPECT_THAT(Deltas(Detokenizer(*tokenizer, true), {kC3, kA9, kC3}),
              ElementsAre("", "é", "", "\uFFFD"));
}

TEST(DetokenizerTest, DropsTheLeadingSpaceOnlyAtTheStartOfAText) {
  for (const char* patch : {"{}", R"({"decoder": {"type": "Metaspace", "replacement": "▁"}})"}) {
    const auto tokenizer = Load(patch).value();
    const auto after = [&](const std::vector<int32_t>& prompt) {
      return Deltas(Detokenizer(*tokenizer, true, prompt), {kSpaceA, kEos, kSpaceA});
    };
    EXPECT_THAT(after({}), ElementsAre("a", "", " a", ""));
    EXPECT_THAT(after({kBos}), ElementsAre("a", "", " a", ""));
    EXPECT_THAT(after({kBos, kSpace}), ElementsAre(" a", "", " a", ""));
    EXPECT_THAT(after({kBos, kC3}), ElementsAre(" a", "", " a", ""));
    EXPECT_THAT(after({kBos, kB, kEos}), ElementsAre(" a", "", " a", ""));
  }
}

}  // namespace
}  // namespace baton
