#include "router/text/tokenizer.h"

#include <algorithm>

#include "absl/memory/memory.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/text/added_token_finder.h"
#include "router/text/bpe.h"
#include "router/text/detokenizer.h"
#include "router/text/normalizer.h"
#include "router/text/pre_tokenizer.h"
#include "router/text/token_table.h"
#include "router/text/tokenizer_import.h"
#include "router/text/tokenizer_spec.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

// Keeps a word's symbols countable in 32 bits, even after normalizing has lengthened it.
constexpr size_t kMaxTextBytes = size_t{128} << 20;

std::string_view SliceMask(std::string_view mask, size_t begin, size_t size) {
  return mask.empty() ? mask : mask.substr(begin, size);
}

// One byte per byte of the text, or empty if there are no ranges. Ranges are cut to the text.
std::string MakePlainMask(size_t text_size, std::span<const std::pair<size_t, size_t>> ranges) {
  std::string mask(ranges.empty() ? 0 : text_size, '\0');
  for (const auto& [begin, end] : ranges) {
    const size_t last = std::min(end, text_size);
    if (begin < last) std::fill_n(&mask[begin], last - begin, '\1');
  }
  return mask;
}

// Appends the ids of the added tokens in `text`, and has `encode_gap(begin, size)` append the ids
// of each stretch around them.
template <typename GapEncoder>
absl::Status EncodeAroundAddedTokens(const AddedTokenFinder& finder, std::string_view text,
                                     std::string_view plain_mask, std::vector<int32_t>& ids,
                                     GapEncoder encode_gap) {
  size_t offset = 0;
  for (const TokenOccurrence& token : finder.Find(text, plain_mask)) {
    if (offset < token.begin) {
      ABSL_RETURN_IF_ERROR(encode_gap(offset, token.begin - offset));
    }
    ids.push_back(token.id);
    offset = token.end;
  }
  return offset < text.size() ? encode_gap(offset, text.size() - offset) : absl::OkStatus();
}

}  // namespace

// In the order in which a text passes them.
struct Tokenizer::Stages {
  // Encodes a stretch of the input that lies between the tokens of `raw_tokens`.
  absl::Status EncodeSegment(Segment segment, Bpe::Encoder& encoder,
                             std::vector<int32_t>& ids) const {
    ABSL_RETURN_IF_ERROR(normalizer.Apply(segment));
    const std::string_view text = segment.text;
    const auto encode_words = [&](size_t begin, size_t size) -> absl::Status {
      const bool starts_input = segment.starts_input && begin == 0;
      ABSL_ASSIGN_OR_RETURN(const Words words,
                            pre_tokenizer.Split(text.substr(begin, size), starts_input));
      for (const TextSpan word : words.spans) encoder.Encode(words[word], ids);
      return absl::OkStatus();
    };
    return EncodeAroundAddedTokens(normalized_tokens, text, segment.plain_mask, ids, encode_words);
  }

  AddedTokenFinder raw_tokens;
  Normalizer normalizer;
  AddedTokenFinder normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe bpe;
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;

  TokenTable token_table;
  // By their bare spelling, for FindSpecialTokens.
  AddedTokenFinder special_tokens;
  std::map<std::string, std::string> named_special_tokens;
  std::optional<int32_t> eos_token_id;
};

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Create(const v1::TextAssets& assets) {
  ABSL_ASSIGN_OR_RETURN(const TokenizerSpec spec, ImportTokenizer(assets));
  ABSL_ASSIGN_OR_RETURN(auto tokenizer, Create(spec), _.SetPrepend() << "tokenizer.json: ");
  return tokenizer;
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Create(const TokenizerSpec& spec) {
  auto stages = std::make_unique<Stages>();
  ABSL_ASSIGN_OR_RETURN(stages->normalizer, Normalizer::Create(spec.normalizer));
  ABSL_ASSIGN_OR_RETURN(stages->pre_tokenizer, PreTokenizer::Create(spec.pre_tokenizer));
  stages->prefix_ids = spec.prefix_ids;
  stages->suffix_ids = spec.suffix_ids;
  stages->named_special_tokens = spec.named_special_tokens;

  const auto eos = spec.named_special_tokens.find("eos_token");
  std::vector<AddedToken> added = spec.added_tokens;
  std::vector<AddedToken> raw;
  std::vector<AddedToken> normalized;
  std::vector<AddedToken> special;
  for (AddedToken& token : added) {
    if (eos != spec.named_special_tokens.end() && token.content == eos->second) {
      stages->eos_token_id = token.id;
    }
    if (token.special) special.push_back({.content = token.content, .id = token.id});
    if (token.normalized) {
      Segment spelling{.text = token.content};
      ABSL_RETURN_IF_ERROR(stages->normalizer.Apply(spelling));
      token.content = std::move(spelling.text);
    }
    (token.normalized ? normalized : raw).push_back(token);
  }
  stages->raw_tokens = AddedTokenFinder(std::move(raw));
  stages->normalized_tokens = AddedTokenFinder(std::move(normalized));
  stages->special_tokens = AddedTokenFinder(std::move(special));

  ABSL_ASSIGN_OR_RETURN(stages->token_table, TokenTable::Create(spec.bpe, added, spec.decoder));
  for (const auto* ids : {&spec.prefix_ids, &spec.suffix_ids}) {
    for (const int32_t id : *ids) {
      if (stages->token_table.Find(id) != nullptr) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("post_processor adds the id ", id, ", which is not in the vocabulary"));
    }
  }
  ABSL_ASSIGN_OR_RETURN(
      stages->bpe, Bpe::Create(spec.bpe, added, stages->pre_tokenizer.leaves_bytes_unmapped()));
  return absl::WrapUnique(new Tokenizer(std::move(stages)));
}

Tokenizer::Tokenizer(std::unique_ptr<const Stages> stages) : stages_(std::move(stages)) {}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text,
                                                       const EncodeOptions& options) const {
  if (text.size() > kMaxTextBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("text has ", text.size(), " bytes; the most is ", kMaxTextBytes));
  }
  if (const size_t invalid = FindInvalidUtf8(text); invalid != std::string_view::npos) {
    return absl::InvalidArgumentError(absl::StrCat("text is not valid UTF-8 at byte ", invalid));
  }
  const std::string plain_mask = MakePlainMask(text.size(), options.plain_ranges);
  Bpe::Encoder encoder(stages_->bpe, /*allow_special=*/plain_mask.empty());
  std::vector<int32_t> ids;
  if (options.add_special_tokens) ids = stages_->prefix_ids;

  const auto encode_segment = [&](size_t begin, size_t size) {
    Segment segment{.text = std::string(text.substr(begin, size)),
                    .plain_mask = std::string(SliceMask(plain_mask, begin, size)),
                    .starts_input = begin == 0};
    return stages_->EncodeSegment(std::move(segment), encoder, ids);
  };
  ABSL_RETURN_IF_ERROR(
      EncodeAroundAddedTokens(stages_->raw_tokens, text, plain_mask, ids, encode_segment));

  if (options.add_special_tokens) {
    ids.insert(ids.end(), stages_->suffix_ids.begin(), stages_->suffix_ids.end());
  }
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, skip_special_tokens);
  std::string text;
  for (const int32_t id : ids) text += detokenizer.Push(id);
  text += detokenizer.Finish();
  return text;
}

std::vector<TokenOccurrence> Tokenizer::FindSpecialTokens(std::string_view text) const {
  return stages_->special_tokens.Find(text, /*plain_mask=*/"");
}

std::string_view Tokenizer::TokenBytes(int32_t id) const {
  const TokenTable::Entry* token = token_table().Find(id);
  return token == nullptr ? std::string_view() : token->bytes;
}

bool Tokenizer::IsSpecial(int32_t id) const {
  const TokenTable::Entry* token = token_table().Find(id);
  return token != nullptr && token->special;
}

const std::map<std::string, std::string>& Tokenizer::named_special_tokens() const {
  return stages_->named_special_tokens;
}

std::optional<int32_t> Tokenizer::eos_token_id() const { return stages_->eos_token_id; }

int32_t Tokenizer::vocab_size() const { return token_table().size(); }

const TokenTable& Tokenizer::token_table() const { return stages_->token_table; }

}  // namespace baton
