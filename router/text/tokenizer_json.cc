#include "router/text/tokenizer_json.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/text/pattern.h"

namespace baton {
namespace {

using Behavior = pre_tokenize::Split::Behavior;
using Prepend = pre_tokenize::MarkSpaces::Prepend;

// The patterns that `tokenizers` has built in.
constexpr std::string_view kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// Numbers as of Unicode 17, which is newer than PCRE2's.
constexpr std::string_view kDigit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";
// ASCII symbols, and punctuation as of Unicode 8.
constexpr std::string_view kPunctuation =
    R"([$+<=>^`|~\x{166D}\x{111C9}]|\p{P}(?<![\x{61D}\x{9FD}\x{A76}\x{C77}\x{C84}\x{1B4E}\x{1B4F})"
    R"(\x{1B7D}-\x{1B7F}\x{2E43}-\x{2E5D}\x{10D00}-\x{10FFF}\x{113D4}-\x{1145D}\x{11660}-\x{116B9})"
    R"(\x{11800}-\x{11FFF}\x{12FF1}\x{12FF2}\x{16D00}-\x{16FFF}\x{1E000}-\x{1EFFF}]))";

// The one model type that is Baton's own. A worker writes it for a GGUF file's SentencePiece
// vocabulary, whose ties no list of merges can express: it has `scores` by id in place of `merges`.
constexpr std::string_view kScoredBpe = "ScoredBPE";
// Finding a piece's merges takes time in the square of its length.
constexpr size_t kMaxScoredPieceBytes = 4096;

constexpr auto kBehaviors = std::to_array<std::pair<std::string_view, Behavior>>({
    {"Removed", Behavior::kRemoved},
    {"Isolated", Behavior::kIsolated},
    {"MergedWithPrevious", Behavior::kMergedWithPrevious},
    {"MergedWithNext", Behavior::kMergedWithNext},
    {"Contiguous", Behavior::kContiguous},
});
constexpr auto kPrependSchemes = std::to_array<std::pair<std::string_view, Prepend>>({
    {"always", Prepend::kAlways},
    {"first", Prepend::kFirst},
    {"never", Prepend::kNever},
});

absl::Status Unsupported(std::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat(what, " is not supported"));
}

absl::Status UnsupportedType(std::string_view type) {
  return Unsupported(absl::StrCat("type \"", type, "\""));
}

// Fails if the member is unset and there is no fallback.
template <typename T>
absl::StatusOr<T> Member(const Json& object, std::string_view key,
                         std::optional<T> fallback = std::nullopt) {
  if (const Json* member = FindMember(object, key)) return JsonAs<T>(*member, key);
  if (fallback.has_value()) return *std::move(fallback);
  return absl::InvalidArgumentError(absl::StrCat(key, " is missing"));
}

absl::StatusOr<const Json*> ArrayMember(const Json& object, std::string_view key) {
  const Json* member = FindMember(object, key);
  if (member != nullptr && member->is_array()) return member;
  return absl::InvalidArgumentError(absl::StrCat(key, " must be an array"));
}

template <typename T, size_t kCount>
absl::StatusOr<T> EnumMember(const Json& object, std::string_view key,
                             const std::array<std::pair<std::string_view, T>, kCount>& names,
                             T fallback) {
  ABSL_ASSIGN_OR_RETURN(const auto given, OptionalMember<std::string>(object, key));
  if (!given.has_value()) return fallback;
  for (const auto& [name, value] : names) {
    if (name == *given) return value;
  }
  return Unsupported(absl::StrCat(key, " \"", *given, "\""));
}

absl::StatusOr<PatternSpec> ReadPattern(const Json& step) {
  if (const Json* pattern = FindMember(step, "pattern")) {
    const bool is_regex = FindMember(*pattern, "Regex") != nullptr;
    ABSL_ASSIGN_OR_RETURN(auto text, Member<std::string>(*pattern, is_regex ? "Regex" : "String"));
    return PatternSpec{std::move(text), is_regex};
  }
  return absl::InvalidArgumentError("pattern is missing");
}

absl::StatusOr<pre_tokenize::MarkSpaces> ReadMetaspace(const Json& step) {
  pre_tokenize::MarkSpaces mark;
  ABSL_ASSIGN_OR_RETURN(mark.marker, Member<std::string>(step, "replacement"));
  if (mark.marker.empty()) return absl::InvalidArgumentError("replacement is empty");
  // Older files have only add_prefix_space.
  ABSL_ASSIGN_OR_RETURN(const bool add_prefix, Member<bool>(step, "add_prefix_space", true));
  ABSL_ASSIGN_OR_RETURN(mark.prepend, EnumMember(step, "prepend_scheme", kPrependSchemes,
                                                 add_prefix ? Prepend::kAlways : Prepend::kNever));
  return mark;
}

absl::Status ReadNormalizer(std::string_view type, const Json& step, TokenizerSpec& spec) {
  std::vector<normalize::Step>& steps = spec.normalizer;
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    steps.emplace_back(normalize::UnicodeForm{.compose = type.ends_with('C'),
                                              .compatibility = type.starts_with("NFK")});
  } else if (type == "Lowercase") {
    steps.emplace_back(normalize::Lowercase());
  } else if (type == "Prepend") {
    ABSL_ASSIGN_OR_RETURN(std::string prefix, Member<std::string>(step, "prepend"));
    steps.emplace_back(normalize::Prepend{std::move(prefix)});
  } else if (type == "Replace") {
    normalize::Replace replace;
    ABSL_ASSIGN_OR_RETURN(replace.pattern, ReadPattern(step));
    ABSL_ASSIGN_OR_RETURN(replace.content, Member<std::string>(step, "content"));
    steps.emplace_back(std::move(replace));
  } else if (type == "Strip") {
    normalize::Strip strip;
    ABSL_ASSIGN_OR_RETURN(strip.left, Member<bool>(step, "strip_left"));
    ABSL_ASSIGN_OR_RETURN(strip.right, Member<bool>(step, "strip_right"));
    steps.emplace_back(strip);
  } else {
    return UnsupportedType(type);
  }
  return absl::OkStatus();
}

absl::Status ReadPreTokenizer(std::string_view type, const Json& step, TokenizerSpec& spec) {
  std::vector<pre_tokenize::Step>& steps = spec.pre_tokenizer;
  const auto split_at = [&](std::string_view regex, Behavior behavior, bool invert = false) {
    steps.emplace_back(pre_tokenize::Split{{std::string(regex), true}, behavior, invert});
  };
  ABSL_ASSIGN_OR_RETURN(const Behavior behavior,
                        EnumMember(step, "behavior", kBehaviors, Behavior::kIsolated));
  if (type == "Split") {
    ABSL_ASSIGN_OR_RETURN(PatternSpec pattern, ReadPattern(step));
    ABSL_ASSIGN_OR_RETURN(const bool invert, Member<bool>(step, "invert", false));
    steps.emplace_back(pre_tokenize::Split{std::move(pattern), behavior, invert});
  } else if (type == "ByteLevel") {
    ABSL_ASSIGN_OR_RETURN(const bool add_prefix, Member<bool>(step, "add_prefix_space"));
    ABSL_ASSIGN_OR_RETURN(const bool use_regex, Member<bool>(step, "use_regex", true));
    if (add_prefix) steps.emplace_back(pre_tokenize::MarkSpaces{" ", Prepend::kAlways});
    if (use_regex) split_at(kByteLevelWords, Behavior::kIsolated);
    steps.emplace_back(pre_tokenize::MapBytes());
  } else if (type == "Metaspace") {
    ABSL_ASSIGN_OR_RETURN(const pre_tokenize::MarkSpaces mark, ReadMetaspace(step));
    ABSL_ASSIGN_OR_RETURN(const bool split, Member<bool>(step, "split", true));
    steps.emplace_back(mark);
    if (split) steps.emplace_back(pre_tokenize::Split{{mark.marker}, Behavior::kMergedWithNext});
  } else if (type == "Digits") {
    ABSL_ASSIGN_OR_RETURN(const bool individual, Member<bool>(step, "individual_digits"));
    split_at(kDigit, individual ? Behavior::kIsolated : Behavior::kContiguous);
  } else if (type == "Punctuation") {
    split_at(kPunctuation, behavior);
  } else if (type == "Whitespace") {
    split_at(absl::StrCat("[", kWordCharacters, "]+|[^", kWordCharacters, "\\s]+"),
             Behavior::kRemoved, /*invert=*/true);
  } else if (type == "WhitespaceSplit") {
    split_at("\\s", Behavior::kRemoved);
  } else {
    return UnsupportedType(type);
  }
  return absl::OkStatus();
}

// The ids of one SpecialToken item of a template.
absl::Status AppendTemplateIds(const Json& step, const Json& item, std::vector<int32_t>& ids) {
  ABSL_ASSIGN_OR_RETURN(const std::string name, Member<std::string>(item, "id"));
  const Json* tokens = FindMember(step, "special_tokens");
  const Json* token = tokens == nullptr ? nullptr : FindMember(*tokens, name);
  if (token == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat("special_tokens lacks \"", name, "\""));
  }
  ABSL_ASSIGN_OR_RETURN(const Json* values, ArrayMember(*token, "ids"));
  for (const Json& value : *values) {
    ABSL_ASSIGN_OR_RETURN(ids.emplace_back(), JsonAs<int32_t>(value, "ids"));
  }
  return absl::OkStatus();
}

absl::Status ReadPostProcessor(std::string_view type, const Json& step, TokenizerSpec& spec) {
  // This one changes only offsets.
  if (type == "ByteLevel") return absl::OkStatus();
  if (type != "TemplateProcessing") return UnsupportedType(type);

  ABSL_ASSIGN_OR_RETURN(const Json* items, ArrayMember(step, "single"));
  std::vector<int32_t> prefix;
  int sequences = 0;
  for (const Json& item : *items) {
    if (const Json* token = FindMember(item, "SpecialToken")) {
      ABSL_RETURN_IF_ERROR(
          AppendTemplateIds(step, *token, sequences == 0 ? prefix : spec.suffix_ids));
    } else {
      ++sequences;
    }
  }
  if (sequences != 1) return Unsupported("a template that does not hold the text exactly once");
  spec.prefix_ids.insert(spec.prefix_ids.begin(), prefix.begin(), prefix.end());
  return absl::OkStatus();
}

// Text can be streamed only if the steps come in the order of DecoderSpec's fields.
class DecoderReader {
 public:
  absl::Status operator()(std::string_view type, const Json& step, TokenizerSpec& spec) {
    DecoderSpec& decoder = spec.decoder;
    if (type == "Replace") {
      ABSL_RETURN_IF_ERROR(Pass(type, Phase::kPieces, Phase::kPieces));
      ABSL_ASSIGN_OR_RETURN(PatternSpec pattern, ReadPattern(step));
      ABSL_ASSIGN_OR_RETURN(std::string content, Member<std::string>(step, "content"));
      if (pattern.is_regex) return Unsupported("Replace with a Regex");
      decoder.replacements.emplace_back(std::move(pattern.text), std::move(content));
    } else if (type == "Metaspace") {
      ABSL_RETURN_IF_ERROR(Pass(type, Phase::kPieces, Phase::kSpacesRestored));
      ABSL_ASSIGN_OR_RETURN(const pre_tokenize::MarkSpaces mark, ReadMetaspace(step));
      decoder.space_marker = mark.marker;
      decoder.first_token_drops_marker = mark.prepend != Prepend::kNever;
    } else if (type == "ByteFallback") {
      ABSL_RETURN_IF_ERROR(Pass(type, Phase::kSpacesRestored, Phase::kBytes));
      decoder.bytes = DecoderSpec::Bytes::kFallback;
    } else if (type == "ByteLevel") {
      ABSL_RETURN_IF_ERROR(Pass(type, Phase::kSpacesRestored, Phase::kFused));
      decoder.bytes = DecoderSpec::Bytes::kAlphabet;
    } else if (type == "Fuse") {
      phase_ = Phase::kFused;
    } else if (type == "Strip") {
      return ReadStrip(step, decoder);
    } else {
      return UnsupportedType(type);
    }
    return absl::OkStatus();
  }

 private:
  enum class Phase { kPieces, kSpacesRestored, kBytes, kFused };

  absl::Status Pass(std::string_view type, Phase latest, Phase next) {
    if (phase_ > latest) return Unsupported(absl::StrCat(type, " at this place in a Sequence"));
    phase_ = next;
    return absl::OkStatus();
  }

  absl::Status ReadStrip(const Json& step, DecoderSpec& decoder) const {
    ABSL_ASSIGN_OR_RETURN(const std::string content, Member<std::string>(step, "content"));
    ABSL_ASSIGN_OR_RETURN(const int32_t start, Member<int32_t>(step, "start"));
    ABSL_ASSIGN_OR_RETURN(const int32_t stop, Member<int32_t>(step, "stop"));
    if (phase_ != Phase::kFused || content != " " || start < 0 || stop != 0 ||
        decoder.strip_leading_spaces != 0) {
      return Unsupported("Strip, other than once, of leading spaces and after Fuse,");
    }
    decoder.strip_leading_spaces = start;
    return absl::OkStatus();
  }

  Phase phase_ = Phase::kPieces;
};

// Calls `read` on `step`, or on each member of it if it is a Sequence.
template <typename Reader>
absl::Status ReadSteps(const Json& step, std::string_view sequence_key, Reader& read,
                       TokenizerSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(const std::string type, Member<std::string>(step, "type"));
  if (type != "Sequence") return read(type, step, spec);
  ABSL_ASSIGN_OR_RETURN(const Json* members, ArrayMember(step, sequence_key));
  for (const Json& member : *members) {
    ABSL_RETURN_IF_ERROR(ReadSteps(member, sequence_key, read, spec));
  }
  return absl::OkStatus();
}

template <typename Reader>
absl::Status ReadSection(const Json& file, std::string_view name, std::string_view sequence_key,
                         Reader read, TokenizerSpec& spec) {
  if (const Json* section = FindMember(file, name)) {
    ABSL_RETURN_IF_ERROR(ReadSteps(*section, sequence_key, read, spec)).SetPrepend()
        << name << ": ";
  }
  return absl::OkStatus();
}

// A merge is ["a", "b"], or "a b" in older files.
absl::Status ReadMerges(const Json& model, BpeSpec& bpe) {
  ABSL_ASSIGN_OR_RETURN(const Json* merges, ArrayMember(model, "merges"));
  bpe.merges.reserve(merges->size());
  for (const Json& merge : *merges) {
    if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
      bpe.merges.emplace_back(merge[0].get<std::string>(), merge[1].get<std::string>());
      continue;
    }
    const std::string line = merge.is_string() ? merge.get<std::string>() : "";
    if (line.starts_with("#version")) continue;
    const size_t space = line.find(' ');
    if (space == std::string::npos || space != line.rfind(' ')) {
      return absl::InvalidArgumentError(
          absl::StrCat("merges[", bpe.merges.size(), "] is not a pair of pieces"));
    }
    bpe.merges.emplace_back(line.substr(0, space), line.substr(space + 1));
  }
  return absl::OkStatus();
}

// As SentencePiece merges: any two pieces that make a third, the one with the best score first.
absl::Status DeriveMerges(const Json& model, BpeSpec& bpe) {
  ABSL_ASSIGN_OR_RETURN(const Json* values, ArrayMember(model, "scores"));
  std::vector<double> scores;
  for (const Json& value : *values) {
    ABSL_ASSIGN_OR_RETURN(scores.emplace_back(), JsonAs<double>(value, "a score"));
  }
  std::vector<double> sorted = scores;
  std::ranges::sort(sorted, std::greater());
  for (const auto& [piece, id] : bpe.vocabulary) {
    if (id < 0 || id >= std::ssize(scores) || piece.size() > kMaxScoredPieceBytes) {
      return absl::InvalidArgumentError(absl::StrCat("piece ", id, " has no score or is too long"));
    }
    const auto rank = std::ranges::lower_bound(sorted, scores[id], std::greater()) - sorted.begin();
    for (size_t cut = 1; cut < piece.size(); ++cut) {
      const std::string_view left = std::string_view(piece).substr(0, cut);
      const std::string_view right = std::string_view(piece).substr(cut);
      if (!bpe.vocabulary.contains(left) || !bpe.vocabulary.contains(right)) continue;
      bpe.merges.emplace_back(left, right);
      bpe.merge_ranks.push_back(rank);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckModelIsPlainBpe(const Json& model) {
  // Older files have no type, and are known by their fields.
  std::string implied_type = "BPE";
  if (FindMember(model, "merges") == nullptr) {
    if (model.contains("unk_id")) implied_type = "Unigram";
    if (model.contains("max_input_chars_per_word")) implied_type = "WordPiece";
  }
  ABSL_ASSIGN_OR_RETURN(const std::string type, Member<std::string>(model, "type", implied_type));
  if (type != "BPE" && type != kScoredBpe) return UnsupportedType(type);
  ABSL_ASSIGN_OR_RETURN(const double dropout, Member<double>(model, "dropout", 0));
  if (dropout != 0) return Unsupported("dropout");
  for (const std::string_view key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    ABSL_ASSIGN_OR_RETURN(const std::string affix, Member<std::string>(model, key, ""));
    if (!affix.empty()) return Unsupported(key);
  }
  return absl::OkStatus();
}

absl::Status ReadModel(const Json& model, BpeSpec& bpe) {
  ABSL_RETURN_IF_ERROR(CheckModelIsPlainBpe(model));
  ABSL_ASSIGN_OR_RETURN(bpe.unk_token, OptionalMember<std::string>(model, "unk_token"));
  ABSL_ASSIGN_OR_RETURN(bpe.fuse_unk, Member<bool>(model, "fuse_unk", false));
  ABSL_ASSIGN_OR_RETURN(bpe.byte_fallback, Member<bool>(model, "byte_fallback", false));
  ABSL_ASSIGN_OR_RETURN(bpe.ignore_merges, Member<bool>(model, "ignore_merges", false));

  const Json* vocab = FindMember(model, "vocab");
  if (vocab == nullptr || !vocab->is_object() || vocab->empty()) {
    return absl::InvalidArgumentError("vocab must be an object of pieces and their ids");
  }
  bpe.vocabulary.reserve(vocab->size());
  for (const auto& [piece, id] : vocab->get_ref<const Json::object_t&>()) {
    ABSL_ASSIGN_OR_RETURN(bpe.vocabulary[piece], JsonAs<int32_t>(id, "an id in vocab"));
  }
  ABSL_ASSIGN_OR_RETURN(const std::string type, Member<std::string>(model, "type", ""));
  return type == kScoredBpe ? DeriveMerges(model, bpe) : ReadMerges(model, bpe);
}

}  // namespace

absl::StatusOr<TokenizerSpec> ReadTokenizerStages(const Json& file) {
  TokenizerSpec spec;
  const Json* model = FindMember(file, "model");
  if (model == nullptr) return absl::InvalidArgumentError("model is missing");
  ABSL_RETURN_IF_ERROR(ReadModel(*model, spec.bpe)).SetPrepend() << "model: ";
  ABSL_RETURN_IF_ERROR(ReadSection(file, "normalizer", "normalizers", ReadNormalizer, spec));
  ABSL_RETURN_IF_ERROR(ReadSection(file, "pre_tokenizer", "pretokenizers", ReadPreTokenizer, spec));
  ABSL_RETURN_IF_ERROR(ReadSection(file, "post_processor", "processors", ReadPostProcessor, spec));
  ABSL_RETURN_IF_ERROR(ReadSection(file, "decoder", "decoders", DecoderReader(), spec));
  if (FindMember(file, "decoder") == nullptr) {
    // The pieces are then joined by spaces.
    spec.decoder = {.space_before_each_token = true, .strip_leading_spaces = 1};
  }
  return spec;
}

}  // namespace baton
