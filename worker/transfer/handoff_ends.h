// The two ends of the hand-off protocol, and what they share. Only Handoff uses them; handoff.h
// describes their events. Pure. Maps are ordered, so that equal events give equal actions.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "worker/transfer/handoff.h"
#include "worker/transfer/handoff_wire.h"

namespace baton {

// Divides the staging buffer into slots, each just as long as its chunk. Sends fill it from the
// bottom and receives from the top, and each leaves the other room for the largest chunk. A receive
// thus never waits for a send, so workers that send to each other cannot deadlock.
class StagingSlots {
 public:
  explicit StagingSlots(int num_blocks) : used_(num_blocks) {}

  // Large, because on a shared GPU each copy costs a time slice whatever its size; yet three fit,
  // so that gathering, moving and scattering overlap.
  int max_chunk_blocks() const { return std::max(1, size() / 4); }

  std::optional<int> TakeForSend(int num_blocks);
  std::optional<int> TakeForReceive(int num_blocks);
  void Release(int slot, int num_blocks);

 private:
  int size() const { return static_cast<int>(used_.size()); }

  std::vector<bool> used_;
};

struct HandoffContext {
  void Send(const std::string& peer, LeaseId lease, WireBody body) {
    actions.emplace_back(SendMessage{peer, EncodeWire({lease, std::move(body)})});
  }
  HandoffTime NewDeadline() const { return now + config.timeout; }
  // What a transfer of these heads moves for each block.
  size_t BlockBytes(const std::optional<HeadRange>& heads) const {
    return heads ? config.block_bytes / config.heads.count * heads->count : config.block_bytes;
  }
  // A peer with which one of an end's transfers has passed its deadline.
  template <typename Transfer>
  std::optional<std::string> FindStalledPeer(const std::map<LeaseId, Transfer>& transfers) const {
    for (const auto& [lease, transfer] : transfers) {
      if (transfer.awaits_peer() && transfer.deadline <= now) return transfer.peer;
    }
    return std::nullopt;
  }

  HandoffConfig config;
  StagingSlots slots;
  std::vector<HandoffAction> actions;
  // Of the event in hand.
  HandoffTime now;
};

template <typename Transfer>
HandoffTime NextDeadline(const std::map<LeaseId, Transfer>& transfers) {
  HandoffTime earliest = HandoffTime::max();
  for (const auto& [lease, transfer] : transfers) {
    if (transfer.awaits_peer()) earliest = std::min(earliest, transfer.deadline);
  }
  return earliest;
}

// A connection that is to be broken off, with every transfer on it.
struct PeerFailure {
  std::string peer;
  absl::Status status;
};

class HandoffSource {
 public:
  explicit HandoffSource(HandoffContext* context) : context_(*context) {}

  void OnRequest(LeaseId lease, WireRequest request);
  void OnPinned(LeaseId lease, std::vector<int32_t> blocks);
  void OnGathered(int slot);
  std::optional<PeerFailure> OnChunkSent(int slot, const absl::Status& status);
  void OnCancel(LeaseId lease);
  void OnPeerQueued(LeaseId lease);
  void EndAllWith(std::string_view peer);

  // Gives free slots to the transfers that wait, a chunk at a time in turn.
  void StartChunks();
  // Tells peers which of their transfers are only waiting their turn.
  void ReportQueued();
  std::optional<std::string> FindStalledPeer() const {
    return context_.FindStalledPeer(transfers_);
  }
  HandoffTime next_deadline() const { return NextDeadline(transfers_); }
  bool idle() const { return transfers_.empty(); }

 private:
  struct Transfer {
    // For a slot or for the device.
    bool queued() const { return blocks && !abandoned && num_sending == 0; }
    bool awaits_peer() const { return num_sending > 0 && !disconnected; }

    std::string peer;
    std::optional<HeadRange> heads;
    bool secondary = false;
    int num_requested = 0;
    int chunk_blocks = 0;
    // Unset until the PinBlocks is answered.
    std::optional<std::vector<int32_t>> blocks;
    int next_block = 0;
    int num_blocks_sent = 0;
    // Chunks.
    int num_gathering = 0;
    int num_sending = 0;
    bool abandoned = false;
    bool disconnected = false;
    HandoffTime deadline;
  };
  struct Chunk {
    LeaseId lease = 0;
    WireChunk range;
  };

  void Abandon(LeaseId lease);
  // Unpins and forgets the transfer if nothing is left to do for it.
  void Settle(LeaseId lease);

  HandoffContext& context_;
  std::map<LeaseId, Transfer> transfers_;
  // By slot.
  std::map<int, Chunk> chunks_;
  // Transfers with blocks still to gather.
  std::deque<LeaseId> queue_;
};

class HandoffDestination {
 public:
  explicit HandoffDestination(HandoffContext* context) : context_(*context) {}

  void Fetch(FetchOrder order);
  void Cancel(LeaseId lease);
  void OnOffer(LeaseId lease, int num_blocks);
  void OnRefusal(LeaseId lease, std::string_view reason);
  void OnChunk(uint64_t ticket, LeaseId lease, WireChunk range, size_t num_bytes);
  std::optional<PeerFailure> OnChunkReceived(int slot, const absl::Status& status);
  void OnSeal(LeaseId lease, int first_block);
  void OnScattered(int slot);
  void OnPeerQueued(LeaseId lease);
  void EndAllWith(std::string_view peer, const absl::Status& status);

  // As the source's, but slots go to chunks in the order of their arrival.
  void StartChunks();
  void ReportQueued();
  std::optional<std::string> FindStalledPeer() const {
    return context_.FindStalledPeer(transfers_);
  }
  HandoffTime next_deadline() const { return NextDeadline(transfers_); }
  bool idle() const { return transfers_.empty(); }

 private:
  struct Block {
    // A chunk that holds it has been accepted.
    bool claimed = false;
    // Of a chunk's first block.
    bool sealed = false;
    bool complete = false;
  };
  struct Transfer {
    // Whether a chunk that has a slot still lacks its bytes or its seal.
    bool receiving() const { return num_slots > num_scattering; }
    // For a slot or for the device. Not while receiving: it might then be queued behind itself.
    bool queued() const { return !result && !receiving() && num_waiting + num_scattering > 0; }
    bool awaits_peer() const { return result ? receiving() && !disconnected : !queued(); }

    std::string peer;
    std::optional<HeadRange> heads;
    std::vector<int32_t> block_ids;
    std::vector<Block> blocks;
    std::optional<int> num_offered;
    int num_leading_complete = 0;
    // Chunks without a slot, with one, and of those the ones being scattered.
    int num_waiting = 0;
    int num_slots = 0;
    int num_scattering = 0;
    // Once set, the lease is dead: no scatter starts.
    std::optional<absl::Status> result;
    bool reported = false;
    bool disconnected = false;
    HandoffTime start;
    HandoffTime deadline;
  };
  enum class Stage : uint8_t { kReceiving, kUnsealed, kScattering };
  struct Chunk {
    uint64_t ticket = 0;
    LeaseId lease = 0;
    WireChunk range;
    Stage stage = Stage::kReceiving;
  };

  // Null if the lease is unknown or dead.
  Transfer* FindLive(LeaseId lease);
  void End(LeaseId lease, absl::Status result);
  void ReleaseSlot(int slot);
  // Scatters what is received and sealed; reports and forgets the transfer as soon as it can.
  void Settle(LeaseId lease);

  HandoffContext& context_;
  std::map<LeaseId, Transfer> transfers_;
  // By slot.
  std::map<int, Chunk> chunks_;
  std::deque<Chunk> waiting_;
};

}  // namespace baton
