#include "worker/checkpoint/model_card.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/files.h"
#include "worker/checkpoint/gguf/model.h"
#include "worker/checkpoint/gguf/text_files.h"

namespace baton {
namespace {

absl::StatusOr<std::string> ReadOrEmpty(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(std::optional<std::string> text, ReadOptionalText(path));
  return std::move(text).value_or("");
}

// An empty result selects the byte vocabulary, which would turn a model that has a tokenizer of its
// own into nonsense.
absl::StatusOr<std::string> ReadTokenizer(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "tokenizer.json";
  ABSL_ASSIGN_OR_RETURN(std::optional<std::string> text, ReadOptionalText(path));
  if (text.has_value()) {
    if (text->empty()) return absl::InvalidArgumentError(absl::StrCat(path.string(), " is empty"));
    return *std::move(text);
  }
  for (const char* other : {"tokenizer.model", "vocab.json", "merges.txt", "tekken.json"}) {
    if (!EntryExists(folder / other)) continue;
    return absl::NotFoundError(
        absl::StrCat(folder.string(), " has ", other,
                     " but no tokenizer.json; transformers' AutoTokenizer writes one with "
                     "save_pretrained"));
  }
  return "";
}

absl::StatusOr<std::string> ReadChatTemplate(const std::filesystem::path& folder) {
  ABSL_ASSIGN_OR_RETURN(const std::string jinja, ReadOrEmpty(folder / "chat_template.jinja"));
  if (!jinja.empty()) return absl::StrReplaceAll(jinja, {{"\r\n", "\n"}});
  ABSL_ASSIGN_OR_RETURN(const Config json, Config::ReadOptional(folder / "chat_template.json"));
  return json.Get<std::string>("chat_template", "");
}

// Older transformers listed a model's templates by name in tokenizer_config.json, and newer ones
// give each a file. A router reads the list.
absl::Status AddToolUseTemplate(const std::filesystem::path& folder, v1::TextAssets& assets) {
  const std::filesystem::path path = folder / "additional_chat_templates/tool_use.jinja";
  ABSL_ASSIGN_OR_RETURN(const std::string for_tools, ReadOrEmpty(path));
  if (for_tools.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const Config config,
                        Config::ReadOptional(folder / "tokenizer_config.json"));
  Json fields = config.object();
  fields["chat_template"] = {{{"name", "default"}, {"template", assets.chat_template()}},
                             {{"name", "tool_use"}, {"template", for_tools}}};
  try {
    assets.set_tokenizer_config_json(fields.dump());
  } catch (const Json::type_error&) {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), " or chat_template.jinja is not UTF-8"));
  }
  assets.clear_chat_template();
  return absl::OkStatus();
}

absl::StatusOr<v1::TextAssets> ReadFolderAssets(const std::filesystem::path& folder,
                                                const std::string& chat_template) {
  ABSL_RETURN_IF_ERROR(RequireFolder(folder));
  v1::TextAssets assets;
  ABSL_ASSIGN_OR_RETURN(*assets.mutable_tokenizer_json(), ReadTokenizer(folder));
  ABSL_ASSIGN_OR_RETURN(*assets.mutable_tokenizer_config_json(),
                        ReadOrEmpty(folder / "tokenizer_config.json"));
  ABSL_ASSIGN_OR_RETURN(*assets.mutable_special_tokens_map_json(),
                        ReadOrEmpty(folder / "special_tokens_map.json"));
  assets.set_chat_template(chat_template);
  if (chat_template.empty()) {
    ABSL_ASSIGN_OR_RETURN(*assets.mutable_chat_template(), ReadChatTemplate(folder));
    ABSL_RETURN_IF_ERROR(AddToolUseTemplate(folder, assets));
  }
  return assets;
}

absl::Status AddEosTokens(const Config& config, v1::ModelCard& card) {
  ABSL_ASSIGN_OR_RETURN(const auto ids, config.GetList<int32_t>("eos_token_id"));
  for (const int32_t id : ids) {
    // Published configs do hold ids that the model cannot produce, such as -1 for "none".
    if (id < 0 || id >= card.vocab_size()) continue;
    if (std::ranges::count(card.eos_token_ids(), id) == 0) card.add_eos_token_ids(id);
  }
  return absl::OkStatus();
}

// bad_words_ids is a list of sequences. Only a client that asks for them gets them banned, so what
// is not one token of the model's is passed over.
void AddBadTokens(const Config& config, v1::ModelCard& card) {
  const Json* words = FindMember(config.object(), "bad_words_ids");
  if (words == nullptr || !words->is_array()) return;
  for (const Json& word : *words) {
    if (!word.is_array() || word.size() != 1) continue;
    const int32_t id = JsonAs<int32_t>(word.front(), "bad_words_ids").value_or(-1);
    if (id >= 0 && id < card.vocab_size()) card.add_bad_token_ids(id);
  }
}

// The fields that vLLM takes; like it, this does not look at do_sample. A bad value is refused
// here, or it would fail every request that leaves the field unset.
absl::StatusOr<v1::SamplingParams> ReadDefaultSampling(const Config& generation) {
  struct FloatField {
    std::string_view key;
    void (v1::SamplingParams::*set)(float);
    double min;
    double max;
    std::string_view range;
  };
  using Limits = std::numeric_limits<float>;
  static constexpr FloatField kFloatFields[] = {
      {"temperature", &v1::SamplingParams::set_temperature, 0, Limits::max(), "at least 0"},
      {"top_p", &v1::SamplingParams::set_top_p, 0, 1, "from 0 to 1"},
      {"min_p", &v1::SamplingParams::set_min_p, 0, 1, "from 0 to 1"},
      {"repetition_penalty", &v1::SamplingParams::set_repetition_penalty, Limits::min(),
       Limits::max(), "above 0"},
  };
  v1::SamplingParams params;
  for (const FloatField& field : kFloatFields) {
    if (!generation.Has(field.key)) continue;
    ABSL_ASSIGN_OR_RETURN(const double value, generation.Get<double>(field.key));
    if (std::isnan(value) || value < field.min || value > field.max) {
      return generation.Invalid(field.key, absl::StrCat("must be ", field.range, ", not ", value));
    }
    (params.*field.set)(static_cast<float>(value));
  }
  if (generation.Has("top_k")) {
    ABSL_ASSIGN_OR_RETURN(const int32_t top_k, generation.Get<int32_t>("top_k"));
    if (top_k < -1) return generation.Invalid("top_k", "must be at least -1");
    params.set_top_k(top_k);
  }
  if (generation.Has("max_new_tokens")) {
    ABSL_ASSIGN_OR_RETURN(const int32_t max_tokens, generation.Get<int32_t>("max_new_tokens"));
    if (max_tokens < 1) return generation.Invalid("max_new_tokens", "must be at least 1");
    params.set_max_tokens(max_tokens);
  }
  return params;
}

absl::Status AddGeneration(const Config& generation, v1::ModelCard& card) {
  ABSL_ASSIGN_OR_RETURN(*card.mutable_default_sampling(), ReadDefaultSampling(generation));
  return AddEosTokens(generation, card);
}

absl::Status AddFolder(const std::filesystem::path& folder, const std::string& chat_template,
                       v1::ModelCard& card) {
  ABSL_ASSIGN_OR_RETURN(*card.mutable_text(), ReadFolderAssets(folder, chat_template));
  ABSL_ASSIGN_OR_RETURN(const Config config, Config::Read(folder / "config.json"));
  ABSL_ASSIGN_OR_RETURN(const Config generation,
                        Config::ReadOptional(folder / "generation_config.json"));
  ABSL_RETURN_IF_ERROR(AddGeneration(generation, card));
  AddBadTokens(generation.Has("bad_words_ids") ? generation : config, card);
  return AddEosTokens(config, card);
}

absl::Status AddGguf(const std::filesystem::path& path, const std::string& chat_template,
                     v1::ModelCard& card) {
  ABSL_ASSIGN_OR_RETURN(const GgufFile file, OpenGgufMetadata(path));
  ABSL_ASSIGN_OR_RETURN(*card.mutable_text(), MakeGgufTextAssets(file));
  card.mutable_text()->set_chat_template(chat_template);
  ABSL_ASSIGN_OR_RETURN(const Config generation, MakeGgufGenerationConfig(file));
  return AddGeneration(generation, card);
}

}  // namespace

absl::StatusOr<v1::TextAssets> ReadTextAssets(const std::filesystem::path& model) {
  if (!IsGgufPath(model)) return ReadFolderAssets(model, "");
  ABSL_ASSIGN_OR_RETURN(const GgufFile file, OpenGgufMetadata(model));
  return MakeGgufTextAssets(file);
}

absl::StatusOr<v1::ModelCard> ReadModelCard(const std::filesystem::path& model,
                                            const ModelCardOverrides& overrides) {
  v1::ModelCard card;
  card.set_name(overrides.name);
  card.set_max_model_len(overrides.max_model_len);
  card.set_vocab_size(overrides.vocab_size);
  ABSL_RETURN_IF_ERROR(IsGgufPath(model) ? AddGguf(model, overrides.chat_template, card)
                                         : AddFolder(model, overrides.chat_template, card));
  return card;
}

}  // namespace baton
