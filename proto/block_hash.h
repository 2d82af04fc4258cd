// Names a KV block by everything that decides its contents, so that equal hashes may share a block.
//
// Hashes are SHA-256 cut to 128 bits: the same in every process, and a caller cannot craft a prompt
// that collides with another's. Safe from any thread.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace baton {

struct BlockHash {
  std::array<uint8_t, 16> bytes = {};

  friend bool operator==(const BlockHash&, const BlockHash&) = default;

  template <typename H>
  friend H AbslHashValue(H state, const BlockHash& hash) {
    return H::combine(std::move(state), hash.bytes);
  }
};

// The parent of a sequence's first block. It digests the byte 'R', then each argument after its
// length as a little-endian uint64; the last only if it is not empty.
BlockHash RootHash(std::string_view model, std::string_view kv_dtype, std::string_view cache_salt,
                   std::string_view adapter_digest = {});

// The block that holds `tokens` and follows `parent`. It digests the byte 'B', the parent, and the
// tokens as little-endian int32.
BlockHash ChainHash(const BlockHash& parent, std::span<const int32_t> tokens);

// Names any other contents, such as a model's. It digests the byte 'C', then `bytes`.
BlockHash ContentHash(std::string_view bytes);

std::string ToHex(const BlockHash& hash);

}  // namespace baton
