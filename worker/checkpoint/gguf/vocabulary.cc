#include "worker/checkpoint/gguf/vocabulary.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

using Kind = GgufVocabulary::Kind;
using Role = GgufVocabulary::Role;

constexpr std::string_view kTokensKey = "tokenizer.ggml.tokens";
constexpr std::string_view kTypesKey = "tokenizer.ggml.token_type";

// By the file's token type: undefined, normal, unknown, control, user-defined, unused and byte.
constexpr Role kRoles[] = {Role::kPiece, Role::kPiece,  Role::kSpecial, Role::kSpecial,
                           Role::kAdded, Role::kUnused, Role::kPiece};

struct NamedToken {
  std::string_view key;
  std::string_view name;
  bool ends_answer = false;
  // The id that SentencePiece gives it unless told otherwise, or -1.
  int32_t sentence_piece_id = -1;
  // If not, an id out of range is no reason to refuse the model.
  bool affects_output = true;
};
constexpr NamedToken kNamedTokens[] = {
    {.key = "tokenizer.ggml.bos_token_id", .name = "bos_token", .sentence_piece_id = 1},
    {.key = "tokenizer.ggml.eos_token_id",
     .name = "eos_token",
     .ends_answer = true,
     .sentence_piece_id = 2},
    {.key = "tokenizer.ggml.eot_token_id", .name = "eot_token", .ends_answer = true},
    {.key = "tokenizer.ggml.eom_token_id", .name = "eom_token", .ends_answer = true},
    {.key = "tokenizer.ggml.unknown_token_id", .name = "unk_token", .sentence_piece_id = 0},
    {.key = "tokenizer.ggml.padding_token_id", .name = "pad_token", .affects_output = false},
};

// Conversion keeps only one of the end tokens that generation_config.json lists, so the others are
// known by their spelling, as in llama.cpp.
constexpr std::string_view kEndSpellings[] = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>",
    "<|eot_id|>",    "<|eom_id|>",      "<|end|>",
    "<EOT>",         "<end_of_turn>",   "<\uFF5Cend\u2581of\u2581sentence\uFF5C>",
};

absl::StatusOr<Kind> ReadKind(const GgufFile& file) {
  constexpr std::string_view kKey = "tokenizer.ggml.model";
  if (!file.metadata().Has(kKey) && !file.metadata().Has(kTokensKey)) return Kind::kNone;
  ABSL_ASSIGN_OR_RETURN(const auto model, file.metadata().Get<std::string>(kKey));
  if (model == "none" || model == "no_vocab") return Kind::kNone;
  if (model == "gpt2") return Kind::kByteLevel;
  if (model == "llama") return Kind::kSentencePiece;
  return file.metadata().Unsupported(kKey, "the tokenizers are gpt2 and llama");
}

absl::Status ReadTokens(const GgufFile& file, GgufVocabulary& vocabulary) {
  const Config& metadata = file.metadata();
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string_view> texts, file.GetStrings(kTokensKey));
  if (texts.empty()) return metadata.Invalid(kTokensKey, "is missing or empty");
  ABSL_ASSIGN_OR_RETURN(std::vector<double> types, file.GetNumbers(kTypesKey));
  if (!metadata.Has(kTypesKey)) types.resize(texts.size());
  if (types.size() != texts.size()) {
    return metadata.Invalid(
        kTypesKey, absl::StrCat("has ", types.size(), " entries for ", texts.size(), " tokens"));
  }
  vocabulary.tokens.reserve(texts.size());
  vocabulary.ids.reserve(texts.size());
  for (int32_t id = 0; id < std::ssize(texts); ++id) {
    if (!(types[id] >= 0 && types[id] < std::size(kRoles))) {
      return metadata.Invalid(kTypesKey, absl::StrCat("has the unknown type ", types[id]));
    }
    const Role role = texts[id].empty() ? Role::kUnused : kRoles[static_cast<int>(types[id])];
    vocabulary.tokens.push_back({texts[id], role});
    if (role != Role::kUnused && !vocabulary.ids.emplace(texts[id], id).second) {
      return metadata.Invalid(
          kTokensKey, absl::StrCat("has \"", absl::Utf8SafeCHexEscape(texts[id]), "\" twice"));
    }
  }
  return absl::OkStatus();
}

// Old files give control tokens the type of any other piece. But some also name a plain piece such
// as "!" as their padding, and that must stay text.
void MarkSpecial(int32_t id, GgufVocabulary& vocabulary) {
  GgufVocabulary::Token& token = vocabulary.tokens[id];
  const bool looks_special = token.text.size() > 2 && token.text.starts_with('<') &&
                             token.text.ends_with('>') && !token.text.starts_with("<0x");
  if (token.role != Role::kAdded && !looks_special) return;
  if (vocabulary.ids.emplace(token.text, id).first->second == id) token.role = Role::kSpecial;
}

void MarkEnd(int32_t id, GgufVocabulary& vocabulary) {
  if (std::ranges::count(vocabulary.end_ids, id) == 0) vocabulary.end_ids.push_back(id);
}

absl::Status ReadNamedTokens(const Config& metadata, GgufVocabulary& vocabulary) {
  for (const NamedToken& named : kNamedTokens) {
    const int32_t fallback = vocabulary.kind == Kind::kSentencePiece ? named.sentence_piece_id : -1;
    ABSL_ASSIGN_OR_RETURN(const int64_t id, metadata.Get<int64_t>(named.key, fallback));
    // "None" is written as -1, and read back as whatever that is in the key's type.
    if (id == -1 || id == UINT32_MAX) continue;
    if (vocabulary.kind != Kind::kNone) {
      if (id < 0 || id >= std::ssize(vocabulary.tokens)) {
        absl::Status error = metadata.Invalid(
            named.key,
            absl::StrCat("is ", id, ", but there are ", vocabulary.tokens.size(), " tokens"));
        if (named.affects_output) return error;
        LOG_FIRST_N(WARNING, 1) << error.message() << "; it is ignored";
        continue;
      }
      vocabulary.named_ids[named.name] = id;
      MarkSpecial(id, vocabulary);
    }
    if (named.ends_answer) MarkEnd(id, vocabulary);
  }
  for (const std::string_view spelling : kEndSpellings) {
    const auto entry = vocabulary.ids.find(spelling);
    if (entry == vocabulary.ids.end()) continue;
    const int32_t id = entry->second;
    MarkSpecial(id, vocabulary);
    MarkEnd(id, vocabulary);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<GgufVocabulary> GgufVocabulary::Read(const GgufFile& file) {
  GgufVocabulary vocabulary;
  ABSL_ASSIGN_OR_RETURN(vocabulary.kind, ReadKind(file));
  if (vocabulary.kind != Kind::kNone) {
    ABSL_RETURN_IF_ERROR(ReadTokens(file, vocabulary));
  }
  ABSL_RETURN_IF_ERROR(ReadNamedTokens(file.metadata(), vocabulary));
  return vocabulary;
}

}  // namespace baton
