// Finds added tokens in a text by their spelling: the leftmost first, and the longest of those that
// start together. Immutable and thread-safe.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "router/text/tokenizer.h"
#include "router/text/tokenizer_spec.h"

namespace baton {

class AddedTokenFinder {
 public:
  explicit AddedTokenFinder(std::vector<AddedToken> tokens = {});

  // The occurrences in `text`, which is valid UTF-8, with the white space that they swallow.
  // `plain_mask` is empty, or non-zero at each byte that may be no part of a special token.
  std::vector<TokenOccurrence> Find(std::string_view text, std::string_view plain_mask) const;

 private:
  // Null if no token may start at `begin`.
  const AddedToken* LongestAt(std::string_view text, std::string_view plain_mask,
                              size_t begin) const;

  std::vector<AddedToken> tokens_;
  // A trie whose root is node 0. The key of an edge is node << 8 | byte.
  absl::flat_hash_map<uint64_t, uint32_t> edges_;
  // For each node, the index of the token that ends there, or -1.
  std::vector<int32_t> node_tokens_ = {-1};
  // Rules out nearly every position without a lookup.
  std::array<bool, 256> is_first_byte_{};
};

}  // namespace baton
