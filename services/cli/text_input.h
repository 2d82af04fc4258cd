// The text of --text, as the tokens of a model. For the main thread.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace baton {

inline constexpr int kDefaultChunkTokens = 512;

// As llama.cpp reads it: the last line has no end. JSON Lines reads as each line's "text", with
// blank lines between them.
absl::StatusOr<std::string> ReadText(const std::string& path);

struct TokenizedText {
  std::vector<int32_t> tokens;
  std::optional<int32_t> bos_token;  // If the tokenizer starts a text with one.

  friend bool operator==(const TokenizedText&, const TokenizedText&) = default;
};

// What spells a special token is text like any other, such as WikiText's <unk>. Fails if a token is
// beyond `vocab_size`.
absl::StatusOr<TokenizedText> TokenizeText(const std::filesystem::path& model, int vocab_size,
                                           std::string_view text);

// The tokens in a chunk, from --ctx-size or else from what the model and the text of `path` have.
absl::StatusOr<int> ChooseChunkSize(std::optional<int> ctx_size, int least, int max_context,
                                    const std::string& path, int64_t num_tokens);

}  // namespace baton
