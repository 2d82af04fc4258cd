// Text to token ids and back, with the ids that the `tokenizers` package gives for the same files.
// A Tokenizer is immutable: any number of threads may share one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace baton {

namespace v1 {
class TextAssets;
}  // namespace v1

class TokenTable;
struct TokenizerSpec;

struct EncodeOptions {
  // Whether the tokenizer puts its own tokens, such as BOS, around the text.
  bool add_special_tokens = true;
  // Bytes [first, second) of the text that users wrote, in any order. The spelling of a special
  // token that touches one of these ranges is encoded as ordinary text.
  std::span<const std::pair<size_t, size_t>> plain_ranges;
};

// An added token, spelled out in bytes [begin, end) of a text.
struct TokenOccurrence {
  size_t begin = 0;
  size_t end = 0;
  int32_t id = 0;

  bool operator==(const TokenOccurrence&) const = default;
};

class Tokenizer {
 public:
  // Reads tokenizer.json and its two companions, and refuses by name whatever is not supported.
  // Without tokenizer.json, the vocabulary is the 256 bytes.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Create(const v1::TextAssets& assets);
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Create(const TokenizerSpec& spec);

  ~Tokenizer();

  // Takes near-linear time. INVALID_ARGUMENT if `text` is not UTF-8.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text,
                                              const EncodeOptions& options = {}) const;

  // Always valid UTF-8. Ids that the tokenizer does not know decode to nothing, since a model's
  // embedding may have spare rows. For a stream, see detokenizer.h.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens = false) const;

  // Where `text` spells a special token, from left to right.
  std::vector<TokenOccurrence> FindSpecialTokens(std::string_view text) const;

  // What the token adds to the middle of a text, which may be part of a character. Empty for an
  // unknown id. Lives as long as the tokenizer.
  std::string_view TokenBytes(int32_t id) const;
  bool IsSpecial(int32_t id) const;

  // "bos_token", "eos_token" and so on, with their text: the variables that a chat template sees.
  const std::map<std::string, std::string>& named_special_tokens() const;
  std::optional<int32_t> eos_token_id() const;
  // One more than the highest id.
  int32_t vocab_size() const;

 private:
  friend class Detokenizer;
  struct Stages;

  explicit Tokenizer(std::unique_ptr<const Stages> stages);
  const TokenTable& token_table() const;

  std::unique_ptr<const Stages> stages_;
};

}  // namespace baton
