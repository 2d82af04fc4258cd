// What each token id decodes to, worked out once so that decoding is a lookup. Immutable and
// thread-safe.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "router/text/tokenizer_spec.h"

namespace baton {

class TokenTable {
 public:
  // Ids index the table, so a file may not choose them freely.
  static constexpr int32_t kMaxSize = 1 << 22;

  struct Entry {
    std::string bytes;
    // As the first token of a text.
    std::string opening_bytes;
    bool special = false;
    bool known = false;
  };

  // An added token takes the place of a piece that has its id.
  static absl::StatusOr<TokenTable> Create(const BpeSpec& bpe,
                                           std::span<const AddedToken> added_tokens,
                                           const DecoderSpec& decoder);

  // Null for an id that has no token.
  const Entry* Find(int32_t id) const {
    return id >= 0 && id < size() && entries_[id].known ? &entries_[id] : nullptr;
  }

  int32_t size() const { return static_cast<int32_t>(entries_.size()); }
  const DecoderSpec& decoder() const { return decoder_; }

 private:
  std::vector<Entry> entries_;
  DecoderSpec decoder_;
};

}  // namespace baton
