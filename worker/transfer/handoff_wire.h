// The hand-off protocol's messages and their bytes. Pure, and safe from any thread.
//
// A message is the version (1 byte), its index in WireBody (1 byte), the lease (8 bytes) and then
// its fields in order. Numbers are little-endian; a string or a list follows its 4-byte length.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "baton/v1/worker.pb.h"
#include "proto/block_hash.h"
#include "worker/transfer/handoff.h"

namespace baton {

inline constexpr uint8_t kWireVersion = 2;

// To the source.
struct WireRequest {
  std::string reply_address;
  std::string source_worker_id;
  v1::KvIdentity identity;
  // What `heads` take of a block.
  uint64_t block_bytes = 0;
  int32_t max_chunk_blocks = 0;
  std::vector<BlockHash> hashes;
  HeadRange heads;
  // The source must have exactly those heads, and sends its blocks as they are.
  bool whole_blocks = true;
  bool secondary = false;
};
struct WireCancel {};
// The transfer waits its turn at the destination.
struct WireDestinationQueued {};

// To the destination. Blocks are counted from the request's first hash.
struct WireOffer {
  int32_t num_blocks = 0;
};
struct WireRefusal {
  std::string reason;
};
// The header of a chunk.
struct WireChunk {
  int32_t first_block = 0;
  int32_t num_blocks = 0;
};
// A receiver may read the sender's slot itself, and so may read it after the sender has given up
// and reused it. This says that it did not.
struct WireSeal {
  int32_t first_block = 0;
};
struct WireSourceQueued {};

// The order is part of the encoding.
using WireBody = std::variant<WireRequest, WireCancel, WireDestinationQueued, WireOffer,
                              WireRefusal, WireChunk, WireSeal, WireSourceQueued>;

struct WireMessage {
  LeaseId lease = 0;
  WireBody body;
};

std::string EncodeWire(const WireMessage& message);

// Unset unless `bytes` are exactly one message of this version, with no negative number.
std::optional<WireMessage> DecodeWire(std::string_view bytes);

struct RankAddress {
  HeadRange heads;
  std::string address;
};

// A worker's transfer address: the version, then the list of its ranks.
std::string EncodeRankAddresses(std::span<const RankAddress> ranks);
// Empty unless `bytes` are exactly that.
std::vector<RankAddress> DecodeRankAddresses(std::string_view bytes);

}  // namespace baton
