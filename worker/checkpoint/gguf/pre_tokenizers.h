// A GGUF file does not hold the patterns that cut text into words, only a name for them in
// `tokenizer.ggml.pre`. This is what the names stand for. Safe from any thread.
#pragma once

#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/checkpoint/config.h"

namespace baton {

struct GgufPreTokenizer {
  // Separated by spaces.
  std::string_view names;
  // Each cuts the words of the one before it at the edges of its matches.
  std::span<const std::string_view> patterns;
  // A word that is a token becomes that token, whatever the merges would make of it.
  bool ignore_merges = false;
  // Unless the file says otherwise.
  bool add_bos = false;
};

absl::StatusOr<const GgufPreTokenizer*> FindGgufPreTokenizer(const Config& metadata);

}  // namespace baton
