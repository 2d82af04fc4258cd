#include "worker/checkpoint/gguf/text_files.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "worker/checkpoint/gguf/pre_tokenizers.h"
#include "worker/checkpoint/gguf/vocabulary.h"

namespace baton {
namespace {

using Kind = GgufVocabulary::Kind;
using Role = GgufVocabulary::Role;

constexpr std::string_view kSpaceMarker = "\u2581";

// They change ids or which tokens may be sampled.
absl::Status RefuseUnsupported(const GgufFile& file) {
  const Config& metadata = file.metadata();
  for (const std::string_view key :
       {"tokenizer.ggml.remove_extra_whitespaces", "tokenizer.ggml.normalizer.lowercase",
        "tokenizer.ggml.normalizer.strip_accents"}) {
    ABSL_ASSIGN_OR_RETURN(const bool is_on, metadata.Get<bool>(key, false));
    if (is_on) return metadata.Unsupported(key, "the only normalizer is NFC");
  }
  for (const std::string_view key :
       {"tokenizer.ggml.precompiled_charsmap", "tokenizer.ggml.suppress_tokens"}) {
    if (file.ArraySize(key) > 0) return metadata.Invalid(key, "is not supported");
  }
  return absl::OkStatus();
}

// Unlike DumpJson, this does not paper over bytes that are no text.
absl::StatusOr<std::string> DumpExactly(const Json& value, const GgufFile& file,
                                        std::string_view key) {
  try {
    return value.dump();
  } catch (const Json::type_error&) {
    return file.metadata().Invalid(key, "holds text that is not UTF-8");
  }
}

Json Replace(std::string_view from, std::string_view to) {
  return {{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
}

Json Sequence(const char* key, Json steps) {
  return {{"type", "Sequence"}, {key, std::move(steps)}};
}

class TokenizerMaker {
 public:
  TokenizerMaker(const GgufFile& file, const GgufVocabulary& vocabulary)
      : file_(file), metadata_(file.metadata()), vocabulary_(vocabulary) {}

  absl::StatusOr<Json> Make() && {
    ABSL_RETURN_IF_ERROR(RefuseUnsupported(file_));
    ABSL_ASSIGN_OR_RETURN(const bool nfc,
                          metadata_.Get<bool>("tokenizer.ggml.normalizer.nfc", false));
    if (nfc) normalizers_.push_back({{"type", "NFC"}});
    ABSL_RETURN_IF_ERROR(vocabulary_.kind == Kind::kByteLevel ? AddByteLevel()
                                                              : AddSentencePiece());
    ABSL_RETURN_IF_ERROR(AddPostProcessor());
    tokenizer_["normalizer"] = Sequence("normalizers", std::move(normalizers_));
    AddTokens();
    return std::move(tokenizer_);
  }

 private:
  static constexpr std::string_view kSchemeKey = "tokenizer.ggml.metaspace.prepend_scheme";

  absl::Status AddByteLevel() {
    ABSL_ASSIGN_OR_RETURN(const auto scheme, metadata_.Get<std::string>(kSchemeKey, "never"));
    if (scheme != "never") return metadata_.Unsupported(kSchemeKey, "bytes have no space marker");
    ABSL_ASSIGN_OR_RETURN(const GgufPreTokenizer* named, FindGgufPreTokenizer(metadata_));
    adds_bos_by_default_ = named->add_bos;
    Json steps = Json::array();
    for (const std::string_view pattern : named->patterns) {
      steps.push_back({{"type", "Split"}, {"pattern", {{"Regex", pattern}}}});
    }
    steps.push_back({{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}});
    tokenizer_["pre_tokenizer"] = Sequence("pretokenizers", std::move(steps));
    tokenizer_["decoder"] = {{"type", "ByteLevel"}};
    model_ = {{"type", "BPE"}, {"ignore_merges", named->ignore_merges}};
    ABSL_ASSIGN_OR_RETURN(model_["merges"], ReadMerges());
    return absl::OkStatus();
  }

  absl::StatusOr<Json> ReadMerges() const {
    constexpr std::string_view kKey = "tokenizer.ggml.merges";
    if (!metadata_.Has(kKey)) return metadata_.Invalid(kKey, "is missing");
    ABSL_ASSIGN_OR_RETURN(const std::vector<std::string_view> lines, file_.GetStrings(kKey));
    Json merges = Json::array();
    for (const std::string_view line : lines) {
      const size_t space = line.find(' ');
      const std::string_view left = line.substr(0, space);
      const std::string_view right = line.substr(space + 1);
      const auto& ids = vocabulary_.ids;
      if (std::ranges::count(line, ' ') != 1 || !ids.contains(left) || !ids.contains(right) ||
          !ids.contains(absl::StrCat(left, right))) {
        return metadata_.Invalid(kKey,
                                 absl::StrCat("has \"", absl::Utf8SafeCHexEscape(line),
                                              "\", which is not two tokens that make a third"));
      }
      merges.emplace_back(line);
    }
    return merges;
  }

  absl::Status AddSentencePiece() {
    adds_bos_by_default_ = true;
    ABSL_ASSIGN_OR_RETURN(const bool add_space,
                          metadata_.Get<bool>("tokenizer.ggml.add_space_prefix", true));
    ABSL_ASSIGN_OR_RETURN(const auto scheme,
                          metadata_.Get<std::string>(kSchemeKey, add_space ? "always" : "never"));
    if (scheme == "always") {
      // Even before a space, and again after each added token.
      normalizers_.push_back({{"type", "Prepend"}, {"prepend", kSpaceMarker}});
    } else if (scheme == "first") {
      tokenizer_["pre_tokenizer"] = {{"type", "Metaspace"},
                                     {"replacement", kSpaceMarker},
                                     {"prepend_scheme", scheme},
                                     {"split", false}};
    } else if (scheme != "never") {
      return metadata_.Unsupported(kSchemeKey, "it must be always, first or never");
    }
    normalizers_.push_back(Replace(" ", kSpaceMarker));
    const Json strip = {
        {"type", "Strip"}, {"content", " "}, {"start", scheme == "never" ? 0 : 1}, {"stop", 0}};
    tokenizer_["decoder"] = Sequence(
        "decoders",
        Json::array(
            {Replace(kSpaceMarker, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}, strip}));
    model_ = {{"type", "ScoredBPE"}, {"byte_fallback", true}, {"fuse_unk", true}};
    if (const auto unk = vocabulary_.named_ids.find("unk_token");
        unk != vocabulary_.named_ids.end()) {
      model_["unk_token"] = vocabulary_.tokens[unk->second].text;
    }
    ABSL_ASSIGN_OR_RETURN(model_["scores"], ReadScores());
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<double>> ReadScores() const {
    constexpr std::string_view kKey = "tokenizer.ggml.scores";
    ABSL_ASSIGN_OR_RETURN(std::vector<double> scores, file_.GetNumbers(kKey));
    const auto is_nan = [](double score) { return std::isnan(score); };
    if (scores.size() != vocabulary_.tokens.size() || std::ranges::any_of(scores, is_nan)) {
      return metadata_.Invalid(kKey, "must hold a number for each token");
    }
    // JSON has no infinity.
    using Limits = std::numeric_limits<double>;
    for (double& score : scores) score = std::clamp(score, Limits::lowest(), Limits::max());
    return scores;
  }

  absl::Status AddPostProcessor() {
    Json& processor = tokenizer_["post_processor"] = {{"type", "TemplateProcessing"}};
    const auto add = [&](std::string_view key, bool fallback, const char* name) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const bool wanted, metadata_.Get<bool>(key, fallback));
      if (!wanted) return absl::OkStatus();
      const auto id = vocabulary_.named_ids.find(name);
      if (id == vocabulary_.named_ids.end()) {
        return metadata_.Invalid(absl::StrCat("tokenizer.ggml.", name, "_id"),
                                 "is missing, but that token is added to every text");
      }
      processor["single"].push_back({{"SpecialToken", {{"id", name}}}});
      processor["special_tokens"][name]["ids"].push_back(id->second);
      return absl::OkStatus();
    };
    ABSL_RETURN_IF_ERROR(add("tokenizer.ggml.add_bos_token", adds_bos_by_default_, "bos_token"));
    processor["single"].push_back({{"Sequence", {{"id", "A"}}}});
    return add("tokenizer.ggml.add_eos_token", false, "eos_token");
  }

  // Added tokens are pieces too, which is what gives them their ids.
  void AddTokens() {
    Json::object_t pieces;
    pieces.reserve(vocabulary_.tokens.size());
    Json added = Json::array();
    for (int32_t id = 0; id < std::ssize(vocabulary_.tokens); ++id) {
      const auto [text, role] = vocabulary_.tokens[id];
      if (role == Role::kUnused) continue;
      pieces.emplace_back(text, id);
      if (role == Role::kPiece) continue;
      added.push_back(
          {{"content", text}, {"special", role == Role::kSpecial}, {"normalized", false}});
    }
    model_["vocab"] = std::move(pieces);
    tokenizer_["added_tokens"] = std::move(added);
    tokenizer_["model"] = std::move(model_);
  }

  const GgufFile& file_;
  const Config& metadata_;
  const GgufVocabulary& vocabulary_;

  bool adds_bos_by_default_ = false;
  Json normalizers_ = Json::array();
  Json model_;
  Json tokenizer_;
};

bool AddsBos(const Json& tokenizer) {
  const Json& processor = tokenizer.at("post_processor");
  return processor.contains("special_tokens") && processor["special_tokens"].contains("bos_token");
}

absl::StatusOr<Json> MakeTokenizerConfig(const Config& metadata, const GgufVocabulary& vocabulary,
                                         bool adds_bos) {
  Json config = Json::object();
  for (const auto& [name, id] : vocabulary.named_ids) {
    const GgufVocabulary::Token& token = vocabulary.tokens[id];
    if (token.role == Role::kSpecial) config[name] = token.text;
  }
  constexpr std::pair<const char*, std::string_view> kTemplates[] = {
      {"default", "tokenizer.chat_template"}, {"tool_use", "tokenizer.chat_template.tool_use"}};
  for (const auto& [name, key] : kTemplates) {
    ABSL_ASSIGN_OR_RETURN(const auto text, metadata.Get<std::string>(key, ""));
    if (!text.empty()) config["chat_template"].push_back({{"name", name}, {"template", text}});
  }
  // llama.cpp adds BOS to a chat as to any text, so some exporters take it out of the template.
  if (adds_bos && config.contains("bos_token")) {
    config["chat_prefix"] = config["bos_token"].get<std::string>();
  } else if (adds_bos) {
    LOG(WARNING) << "tokenizer.ggml.bos_token_id is no control token, so it is not added to chats";
  }
  return config;
}

}  // namespace

absl::StatusOr<v1::TextAssets> MakeGgufTextAssets(const GgufFile& file) {
  ABSL_ASSIGN_OR_RETURN(const GgufVocabulary vocabulary, GgufVocabulary::Read(file));
  v1::TextAssets assets;
  bool adds_bos = false;
  if (vocabulary.kind != Kind::kNone) {
    ABSL_ASSIGN_OR_RETURN(const Json tokenizer, TokenizerMaker(file, vocabulary).Make());
    adds_bos = AddsBos(tokenizer);
    ABSL_ASSIGN_OR_RETURN(*assets.mutable_tokenizer_json(),
                          DumpExactly(tokenizer, file, "tokenizer.ggml.tokens"));
  }
  ABSL_ASSIGN_OR_RETURN(const Json config,
                        MakeTokenizerConfig(file.metadata(), vocabulary, adds_bos));
  ABSL_ASSIGN_OR_RETURN(*assets.mutable_tokenizer_config_json(),
                        DumpExactly(config, file, "tokenizer.chat_template"));
  return assets;
}

absl::StatusOr<Config> MakeGgufGenerationConfig(const GgufFile& file) {
  constexpr std::pair<std::string_view, const char*> kSamplingFields[] = {
      {"general.sampling.temp", "temperature"},
      {"general.sampling.top_k", "top_k"},
      {"general.sampling.top_p", "top_p"},
      {"general.sampling.min_p", "min_p"},
      {"general.sampling.penalty_repeat", "repetition_penalty"},
  };
  ABSL_ASSIGN_OR_RETURN(const GgufVocabulary vocabulary, GgufVocabulary::Read(file));
  Json config = {{"eos_token_id", vocabulary.end_ids}};
  for (const auto& [key, field] : kSamplingFields) {
    if (const Json* value = FindMember(file.metadata().object(), key)) config[field] = *value;
  }
  return Config::FromObject(std::move(config), file.name());
}

}  // namespace baton
