#include "router/text/tokenizer_import.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "baton/v1/worker.pb.h"
#include "proto/json.h"
#include "router/text/tokenizer_json.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

// The names that transformers fills in where the files leave them out.
struct ClassDefault {
  std::string_view tokenizer_class;
  std::string_view name;
  std::string_view content;
};
constexpr auto kClassDefaults = std::to_array<ClassDefault>({
    {"GPT2Tokenizer", "bos_token", "<|endoftext|>"},
    {"GPT2Tokenizer", "eos_token", "<|endoftext|>"},
    {"GPT2Tokenizer", "unk_token", "<|endoftext|>"},
    {"LlamaTokenizer", "bos_token", "<s>"},
    {"LlamaTokenizer", "eos_token", "</s>"},
    {"LlamaTokenizer", "unk_token", "<unk>"},
    {"Qwen2Tokenizer", "eos_token", "<|endoftext|>"},
    {"Qwen2Tokenizer", "pad_token", "<|endoftext|>"},
    {"Qwen2Tokenizer", "unk_token", "<|endoftext|>"},
});

TokenizerSpec ByteVocabulary() {
  TokenizerSpec spec;
  for (int32_t byte = 0; byte < 256; ++byte) {
    std::string piece;
    AppendInByteAlphabet(std::string(1, static_cast<char>(byte)), piece);
    spec.bpe.vocabulary.emplace(std::move(piece), byte);
  }
  spec.pre_tokenizer.emplace_back(pre_tokenize::MapBytes());
  spec.decoder.bytes = DecoderSpec::Bytes::kAlphabet;
  return spec;
}

// An absent file reads as an empty object.
absl::StatusOr<Json> ParseObject(std::string_view text, std::string_view file_name) {
  if (text.empty()) return Json::object();
  ABSL_ASSIGN_OR_RETURN(Json file, ParseJson(text, file_name));
  if (file.is_object()) return file;
  return absl::InvalidArgumentError(absl::StrCat(file_name, " must hold a JSON object"));
}

// A token is its text, or an object with `content` and flags.
absl::StatusOr<AddedToken> ReadToken(const Json& value, std::string_view what, bool force_special) {
  AddedToken token;
  const Json* content = value.is_object() ? FindMember(value, "content") : &value;
  if (content == nullptr) return absl::InvalidArgumentError(absl::StrCat(what, " has no content"));
  ABSL_ASSIGN_OR_RETURN(token.content, JsonAs<std::string>(*content, what));
  const auto read_flag = [&](std::string_view key, bool& flag) -> absl::Status {
    if (const Json* member = FindMember(value, key)) {
      ABSL_ASSIGN_OR_RETURN(flag, JsonAs<bool>(*member, absl::StrCat(what, ".", key)));
    }
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(read_flag("special", token.special));
  token.special = token.special || force_special;
  token.normalized = !token.special;
  ABSL_RETURN_IF_ERROR(read_flag("normalized", token.normalized));
  ABSL_RETURN_IF_ERROR(read_flag("single_word", token.single_word));
  ABSL_RETURN_IF_ERROR(read_flag("lstrip", token.lstrip));
  ABSL_RETURN_IF_ERROR(read_flag("rstrip", token.rstrip));
  return token;
}

// Adds tokens to a spec. Like `tokenizers`, it gives a token the id of its piece or else the next
// free id, and does not read the ids in the files.
class TokenAdder {
 public:
  explicit TokenAdder(TokenizerSpec& spec)
      : spec_(spec), next_id_(static_cast<int32_t>(spec.bpe.vocabulary.size())) {}

  // A token that was added before takes the new flags, but stays special.
  void Add(AddedToken token) {
    if (token.content.empty()) return;
    if (AddedToken* known = Find(token.content)) {
      token.id = known->id;
      token.special = token.special || known->special;
      *known = std::move(token);
      return;
    }
    const auto piece = spec_.bpe.vocabulary.find(token.content);
    token.id = piece != spec_.bpe.vocabulary.end() ? piece->second : next_id_++;
    indices_.emplace(token.content, spec_.added_tokens.size());
    spec_.added_tokens.push_back(std::move(token));
  }

  // Null if it has not been added.
  AddedToken* Find(std::string_view content) {
    const auto entry = indices_.find(content);
    return entry == indices_.end() ? nullptr : &spec_.added_tokens[entry->second];
  }

 private:
  TokenizerSpec& spec_;
  absl::flat_hash_map<std::string, size_t> indices_;
  int32_t next_id_;
};

absl::Status ReadAddedTokens(const Json& file, TokenAdder& adder) {
  const Json* tokens = FindMember(file, "added_tokens");
  if (tokens == nullptr) return absl::OkStatus();
  if (!tokens->is_array()) return absl::InvalidArgumentError("added_tokens must be an array");
  for (const Json& value : *tokens) {
    ABSL_ASSIGN_OR_RETURN(AddedToken token, ReadToken(value, "added_tokens[]", false));
    adder.Add(std::move(token));
  }
  return absl::OkStatus();
}

absl::Status ReadAddedTokensDecoder(const Json& tokens, TokenAdder& adder) {
  if (!tokens.is_object()) {
    return absl::InvalidArgumentError("added_tokens_decoder must be an object");
  }
  std::map<int32_t, AddedToken> by_id;
  for (const auto& [key, value] : tokens.get_ref<const Json::object_t&>()) {
    const std::string what = absl::StrCat("added_tokens_decoder[", key, "]");
    int32_t id = 0;
    if (!absl::SimpleAtoi(key, &id)) {
      return absl::InvalidArgumentError(absl::StrCat(what, ": the key must be a token id"));
    }
    ABSL_ASSIGN_OR_RETURN(by_id[id], ReadToken(value, what, /*force_special=*/false));
  }
  for (auto& [id, token] : by_id) adder.Add(std::move(token));
  return absl::OkStatus();
}

// The special tokens that the two companion files name or list. A later file overrides.
class SpecialTokens {
 public:
  absl::Status ReadClassDefaults(const Json& config) {
    ABSL_ASSIGN_OR_RETURN(const auto name, OptionalMember<std::string>(config, "tokenizer_class"));
    if (!name.has_value()) return absl::OkStatus();
    for (const ClassDefault& entry : kClassDefaults) {
      if (entry.tokenizer_class != absl::StripSuffix(*name, "Fast")) continue;
      Named(entry.name) = {.content = std::string(entry.content), .special = true};
    }
    return absl::OkStatus();
  }

  absl::Status Read(const Json& file) {
    for (const auto& [key, value] : file.get_ref<const Json::object_t&>()) {
      const bool is_list = key == "additional_special_tokens" || key == "extra_special_tokens";
      if (is_list && value.is_object()) {
        for (const auto& [name, token] : value.get_ref<const Json::object_t&>()) {
          ABSL_RETURN_IF_ERROR(ReadNamed(name, token));
        }
      } else if (is_list) {
        for (const Json& token : value) {
          ABSL_ASSIGN_OR_RETURN(listed_.emplace_back(), ReadToken(token, key, true));
        }
      } else if (key.ends_with("_token") && !value.is_boolean()) {
        // The booleans are switches, such as add_bos_token.
        ABSL_RETURN_IF_ERROR(ReadNamed(key, value));
      }
    }
    return absl::OkStatus();
  }

  // A token that is already added keeps its flags, except that a name makes it special.
  void AddTo(TokenAdder& adder, TokenizerSpec& spec) const {
    for (const auto& [name, token] : named_) {
      if (token.content.empty()) continue;
      spec.named_special_tokens[name] = token.content;
      if (AddedToken* known = adder.Find(token.content)) {
        known->special = true;
      } else {
        adder.Add(token);
      }
    }
    for (const AddedToken& token : listed_) {
      if (adder.Find(token.content) == nullptr) adder.Add(token);
    }
  }

 private:
  AddedToken& Named(std::string_view name) {
    for (auto& [known_name, token] : named_) {
      if (known_name == name) return token;
    }
    return named_.emplace_back(name, AddedToken()).second;
  }

  absl::Status ReadNamed(std::string_view name, const Json& value) {
    AddedToken& token = Named(name);
    token = {};
    if (value.is_null()) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(token, ReadToken(value, name, /*force_special=*/true));
    return absl::OkStatus();
  }

  // In the order in which transformers gives new tokens their ids. An empty token is unset.
  std::vector<std::pair<std::string, AddedToken>> named_ = {
      {"bos_token", {}}, {"eos_token", {}}, {"unk_token", {}},  {"sep_token", {}},
      {"pad_token", {}}, {"cls_token", {}}, {"mask_token", {}},
  };
  std::vector<AddedToken> listed_;
};

absl::Status ReadCompanionFiles(const v1::TextAssets& assets, TokenAdder& adder,
                                TokenizerSpec& spec) {
  constexpr std::string_view kConfig = "tokenizer_config.json";
  constexpr std::string_view kMap = "special_tokens_map.json";
  ABSL_ASSIGN_OR_RETURN(const Json config, ParseObject(assets.tokenizer_config_json(), kConfig));
  SpecialTokens special_tokens;
  ABSL_RETURN_IF_ERROR(special_tokens.ReadClassDefaults(config)).SetPrepend() << kConfig << ": ";
  ABSL_RETURN_IF_ERROR(special_tokens.Read(config)).SetPrepend() << kConfig << ": ";
  if (const Json* tokens = FindMember(config, "added_tokens_decoder")) {
    ABSL_RETURN_IF_ERROR(ReadAddedTokensDecoder(*tokens, adder)).SetPrepend() << kConfig << ": ";
  } else {
    ABSL_ASSIGN_OR_RETURN(const Json map, ParseObject(assets.special_tokens_map_json(), kMap));
    ABSL_RETURN_IF_ERROR(special_tokens.Read(map)).SetPrepend() << kMap << ": ";
  }
  special_tokens.AddTo(adder, spec);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TokenizerSpec> ImportTokenizer(const v1::TextAssets& assets) {
  if (assets.tokenizer_json().empty()) return ByteVocabulary();
  constexpr std::string_view kFile = "tokenizer.json";
  ABSL_ASSIGN_OR_RETURN(const Json file, ParseObject(assets.tokenizer_json(), kFile));
  ABSL_ASSIGN_OR_RETURN(TokenizerSpec spec, ReadTokenizerStages(file),
                        _.SetPrepend() << kFile << ": ");
  TokenAdder adder(spec);
  ABSL_RETURN_IF_ERROR(ReadAddedTokens(file, adder)).SetPrepend() << kFile << ": ";
  ABSL_RETURN_IF_ERROR(ReadCompanionFiles(assets, adder, spec));
  return spec;
}

}  // namespace baton
