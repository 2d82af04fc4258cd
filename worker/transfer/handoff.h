// The protocol by which KV blocks move from one worker to another. One object plays both ends.
//
//   destination                              source
//   Request(lease, identity, hashes)   ->    compares identities; has the blocks pinned
//                                      <-    Offer(how many blocks), or Refusal
//   receives into a staging slot       <-    a chunk, gathered into a staging slot
//   scatters it into reserved blocks   <-    Seal: the slot was intact until the send completed
//
// A peer never reaches the KV cache, only the staging buffer, so a late chunk cannot touch blocks
// that have been reused. Each rank of a tensor-parallel group is a peer of its own, and a transfer
// between groups of different sizes moves only some KV heads of each block.
//
// Pure: events in, actions out, time as an argument. For one thread at a time. After any call, the
// driver carries out TakeActions() in order. It must answer each action that names an answer
// exactly once, whatever has happened since. Messages and chunks may be lost, delayed or reordered.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "proto/block_hash.h"

namespace baton {

// Names one transfer at both ends. Whoever knows it can write the reserved blocks, so it is random,
// and it is never used twice.
using LeaseId = uint64_t;

using HandoffTime = std::chrono::steady_clock::time_point;

// Consecutive KV heads of the model.
struct HeadRange {
  int32_t first = 0;
  int32_t count = 1;

  int64_t end() const { return int64_t{first} + count; }
  bool Contains(const HeadRange& other) const {
    return other.count > 0 && other.first >= first && other.end() <= end();
  }
  friend bool operator==(const HeadRange&, const HeadRange&) = default;
};

struct HandoffConfig {
  std::string worker_id;
  // How peers reach this worker; opaque here.
  std::string address;
  v1::KvIdentity identity;
  // Those that this pool holds, and what they take of a block over all layers.
  HeadRange heads;
  size_t block_bytes = 0;
  // The size of the staging buffer; at least kMinStagingBlocks. A chunk is up to a quarter of it.
  int staging_blocks = 0;
  // How long a transfer may make no progress. Waiting for a slot or a copy does not count.
  std::chrono::nanoseconds timeout = std::chrono::seconds(5);
};

// One for each direction.
inline constexpr int kMinStagingBlocks = 2;

// Asks a peer for consecutive blocks of one prefix.
struct FetchOrder {
  LeaseId lease = 0;
  std::string peer_worker_id;
  std::string peer_address;
  std::vector<BlockHash> hashes;
  // Reserved, one per hash. They belong to the transfer until its FetchDone.
  std::vector<int32_t> blocks;
  // Heads that both ends hold. Unset moves whole blocks, from a peer that has the same heads.
  std::optional<HeadRange> heads;
  // Another transfer moves other heads of the same blocks, and the source counts that one.
  bool secondary = false;
};

// Actions for the owner of the blocks.

// Keep the longest prefix of `hashes` whose KV is complete in the pool. Answer: OnPinned.
struct PinBlocks {
  LeaseId lease = 0;
  std::vector<BlockHash> hashes;
};

// Follows every OnPinned exactly once, even one with no blocks. Nothing reads them any more, and no
// chunk of them is on its way, so a draining worker may exit.
struct UnpinBlocks {
  LeaseId lease = 0;
  // Blocks whose send completed; 0 for a secondary transfer.
  int num_sent = 0;
};

// Follows every Fetch exactly once, even a cancelled one. Nothing writes its blocks any more.
struct FetchDone {
  LeaseId lease = 0;
  // The leading blocks that now hold their KV, even after an error. The others hold anything.
  int num_blocks = 0;
  // OK if all that the peer had has come, which may be less than was asked for, or nothing.
  // Otherwise FailedPrecondition (refused, naming the field), Cancelled, DeadlineExceeded or
  // Unavailable.
  absl::Status status;
  // Since the Fetch.
  double seconds = 0;
};

// Actions for the device. A slot is a run of staging blocks, named by the index of its first.
// With `heads`, only those are copied, and they are packed at the start of the slot.

// Copy blocks[i] of the pool to staging block slot + i. Answer: OnGathered.
struct GatherBlocks {
  int slot = 0;
  std::vector<int32_t> blocks;
  std::optional<HeadRange> heads;
};

// Copy staging block slot + i to blocks[i] of the pool. Answer: OnScattered.
struct ScatterBlocks {
  int slot = 0;
  std::vector<int32_t> blocks;
  std::optional<HeadRange> heads;
};

// Actions for the network. A peer is named by its address.

// Becomes the peer's OnMessage.
struct SendMessage {
  std::string peer;
  std::string bytes;
};

// Becomes the peer's OnChunk. Answer: OnChunkSent, once the peer has received or dropped the chunk,
// or the send has failed.
struct SendChunk {
  std::string peer;
  std::string header;
  int slot = 0;
  int num_blocks = 0;
  size_t num_bytes = 0;
};

// Each OnChunk leads to one ReceiveChunk or one DropChunk, though maybe not at once.
// Answer: OnChunkReceived, once nothing writes the slot any more.
struct ReceiveChunk {
  uint64_t ticket = 0;
  std::string peer;
  int slot = 0;
  int num_blocks = 0;
  size_t num_bytes = 0;
};

struct DropChunk {
  uint64_t ticket = 0;
};

// Break off every SendChunk and ReceiveChunk under way with the peer, so that they are answered
// without its help. A later send connects again.
struct Disconnect {
  std::string peer;
};

using HandoffAction = std::variant<PinBlocks, UnpinBlocks, FetchDone, GatherBlocks, ScatterBlocks,
                                   SendMessage, SendChunk, ReceiveChunk, DropChunk, Disconnect>;

class Handoff {
 public:
  explicit Handoff(HandoffConfig config);
  ~Handoff();

  // From the owner of the blocks.
  void Fetch(FetchOrder order, HandoffTime now);
  // Does nothing if the fetch is done.
  void Cancel(LeaseId lease, HandoffTime now);
  // `blocks` hold the leading hashes of the PinBlocks; there may be none.
  void OnPinned(LeaseId lease, std::vector<int32_t> blocks, HandoffTime now);

  // From the device.
  void OnGathered(int slot, HandoffTime now);
  void OnScattered(int slot, HandoffTime now);

  // From the network. What is malformed, or names no live transfer, is dropped.
  void OnMessage(std::string_view bytes, HandoffTime now);
  // A chunk waits to be received. `ticket` is the driver's own name for it.
  void OnChunk(uint64_t ticket, std::string_view header, size_t num_bytes, HandoffTime now);
  void OnChunkSent(int slot, const absl::Status& status, HandoffTime now);
  void OnChunkReceived(int slot, const absl::Status& status, HandoffTime now);
  // The connection has broken, or cannot be made. Ends every transfer with the peer.
  void OnPeerError(std::string_view peer, const absl::Status& status, HandoffTime now);

  // Applies deadlines. Call it at next_tick() or soon after; more often does no harm.
  void Tick(HandoffTime now);
  // Unset when idle.
  std::optional<HandoffTime> next_tick() const;

  std::vector<HandoffAction> TakeActions();

  // Whether no transfer is left, and so no slot is held and no answer is owed.
  bool idle() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace baton
