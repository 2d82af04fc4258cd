// What defines a BPE tokenizer, as plain data that belongs to no file format. An importer reduces
// its files to this, and Tokenizer::Create compiles it. All strings are UTF-8.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace baton {

struct PatternSpec {
  // A regular expression in Oniguruma's syntax, or a literal.
  std::string text;
  bool is_regex = false;
};

namespace normalize {

// NFC, NFD, NFKC or NFKD.
struct UnicodeForm {
  bool compose = false;
  bool compatibility = false;
};
struct Lowercase {};
struct Prepend {
  std::string prefix;
};
struct Replace {
  PatternSpec pattern;
  std::string content;
};
// Removes white space.
struct Strip {
  bool left = false;
  bool right = false;
};
using Step = std::variant<UnicodeForm, Lowercase, Prepend, Replace, Strip>;

}  // namespace normalize

namespace pre_tokenize {

// Cuts each word at the matches of a pattern.
struct Split {
  // What becomes of a match.
  enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

  PatternSpec pattern;
  Behavior behavior = Behavior::kIsolated;
  // The text between the matches takes their role.
  bool invert = false;
};
// Writes spaces as `marker`, and may put one before a word that has none.
struct MarkSpaces {
  // kFirst is only for the word that starts the input.
  enum class Prepend { kNever, kFirst, kAlways };

  std::string marker;
  Prepend prepend = Prepend::kNever;
};
// Writes each byte as its character in the byte alphabet (see unicode.h).
struct MapBytes {};
using Step = std::variant<Split, MarkSpaces, MapBytes>;

}  // namespace pre_tokenize

struct BpeSpec {
  // Piece to id.
  absl::flat_hash_map<std::string, int32_t> vocabulary;
  // Pairs of pieces; the first is merged first.
  std::vector<std::pair<std::string, std::string>> merges;
  // Empty, or a rank for each merge in place of its index. Among equals, the leftmost pair is
  // first.
  std::vector<uint32_t> merge_ranks;
  // Stands for a character that has no piece. Without it, such a character is dropped.
  std::optional<std::string> unk_token;
  // One unk_token for a whole run of such characters.
  bool fuse_unk = false;
  // Tries the pieces "<0x00>" to "<0xFF>" before unk_token.
  bool byte_fallback = false;
  // A word that is a piece becomes that piece, whatever the merges would make of it.
  bool ignore_merges = false;
};

// A token that is found by its spelling, before the text is cut into words.
struct AddedToken {
  std::string content;
  int32_t id = 0;
  // A control token, which decoding may skip and users' text may be kept from spelling.
  bool special = false;
  // Sought in the normalized text, by its own normalized spelling.
  bool normalized = false;
  // Not recognised next to a letter or digit.
  bool single_word = false;
  // Swallows the white space on that side.
  bool lstrip = false;
  bool rstrip = false;
};

// How pieces become text, in the order of these fields.
struct DecoderSpec {
  enum class Bytes { kNone, kFallback, kAlphabet };

  // Within each piece.
  std::vector<std::pair<std::string, std::string>> replacements;
  // If not empty, stands for a space.
  std::string space_marker;
  // In the first token of a text, the marker stands for nothing.
  bool first_token_drops_marker = false;
  // How pieces spell raw bytes: as "<0x0A>", or in the byte alphabet.
  Bytes bytes = Bytes::kNone;
  bool space_before_each_token = false;
  // Up to this many spaces are removed from the start of a text.
  int32_t strip_leading_spaces = 0;
};

struct TokenizerSpec {
  std::vector<AddedToken> added_tokens;
  std::vector<normalize::Step> normalizer;
  std::vector<pre_tokenize::Step> pre_tokenizer;
  BpeSpec bpe;
  // What add_special_tokens puts around a text.
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
  DecoderSpec decoder;
  // From "bos_token" and the like to the content of an added token.
  std::map<std::string, std::string> named_special_tokens;
};

}  // namespace baton
