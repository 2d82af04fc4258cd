// Makes the agents of a worker's ranks look like one agent that holds every KV head.
//
// A fetch becomes one transfer, with a lease of its own, for each rank here and each rank of the
// peer that it needs heads from. So blocks go straight from rank to rank, whatever the two sizes.
// The fetch is done when all of them are, and has the blocks that all of them brought.
//
// Lives on rank 0, beside the scheduler. Thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "worker/transfer/handoff.h"
#include "worker/transfer/transfer_agent.h"

namespace baton {

// Some heads, which one rank takes from one rank of the peer.
struct TransferPiece {
  int rank = 0;
  int peer_rank = 0;
  HeadRange heads;

  friend bool operator==(const TransferPiece&, const TransferPiece&) = default;
};

// The fewest pieces that give each rank each of its heads once, or none if the peer lacks a head.
// Ranks that want a head which several of the peer's hold take it from different ones.
std::vector<TransferPiece> PlanPieces(std::span<const HeadRange> ranks,
                                      std::span<const HeadRange> peer_ranks);

// A FetchOrder's peer_address is here the result of EncodeRankAddresses.
class GroupTransfer final : public TransferCommands {
 public:
  struct Rank {
    HeadRange heads;
    // Must outlive the last command.
    TransferCommands* agent = nullptr;
  };

  // `on_event` runs inside On or Fetch, and must not call this object.
  GroupTransfer(std::vector<Rank> ranks, std::function<void(TransferEvent)> on_event)
      : ranks_(std::move(ranks)), on_event_(std::move(on_event)) {}

  void Fetch(FetchOrder order) override;
  void Cancel(LeaseId lease) override;
  void Pinned(LeaseId lease, std::vector<int32_t> blocks) override;

  // Takes every event of every rank's agent.
  void On(int rank, TransferEvent event);

 private:
  // A rank, and a lease of its agent. Peers choose leases too, so two ranks may have the same one.
  using RankLease = std::pair<int, LeaseId>;

  void Handle(int rank, PinBlocks pin);
  void Handle(int rank, UnpinBlocks unpin);
  void Handle(int rank, const FetchDone& piece);
  void CancelPieces(LeaseId lease);

  const std::vector<Rank> ranks_;
  const std::function<void(TransferEvent)> on_event_;

  std::mutex mutex_;
  // What the pieces that have ended add up to, by the lease of their fetch.
  std::map<LeaseId, FetchDone> fetches_;
  // The lease that the scheduler's side knows, for each piece under way in either direction.
  std::map<RankLease, LeaseId> incoming_;
  std::map<RankLease, LeaseId> outgoing_;
  LeaseId next_pin_ = 1;
};

}  // namespace baton
