// The tokens of a GGUF file, checked, and which of them play a special part. It refers to the file.
// Plain data; safe from any thread.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "worker/checkpoint/gguf/file.h"

namespace baton {

struct GgufVocabulary {
  enum class Kind : uint8_t {
    kNone,           // The file has no vocabulary.
    kByteLevel,      // Merges by a list.
    kSentencePiece,  // Merges by the tokens' scores.
  };
  enum class Role : uint8_t {
    kPiece,
    kAdded,    // Found by its spelling, before the text is cut into words.
    kSpecial,  // Likewise, and a control token.
    kUnused,   // Only fills a row of the embedding.
  };
  struct Token {
    std::string_view text;
    Role role = Role::kPiece;
  };

  static absl::StatusOr<GgufVocabulary> Read(const GgufFile& file);

  Kind kind = Kind::kNone;
  std::vector<Token> tokens;  // By id.
  // Of all that are in use.
  absl::flat_hash_map<std::string_view, int32_t> ids;
  // "bos_token", "eos_token" and the like, as tokenizer_config.json names them.
  std::map<std::string_view, int32_t> named_ids;
  // Each of these ends an answer.
  std::vector<int32_t> end_ids;
};

}  // namespace baton
