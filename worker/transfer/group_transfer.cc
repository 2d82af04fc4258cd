#include "worker/transfer/group_transfer.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <variant>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "worker/transfer/handoff_wire.h"

namespace baton {
namespace {

// The peer's ranks that hold `head` and the most of the wanted heads after it, up to `end`.
std::vector<int> FindBestHolders(std::span<const HeadRange> peer_ranks, int32_t head, int64_t end) {
  std::vector<int> holders;
  int64_t furthest = 0;
  for (int rank = 0; rank < std::ssize(peer_ranks); ++rank) {
    if (!peer_ranks[rank].Contains({head, 1})) continue;
    const int64_t reach = std::min(peer_ranks[rank].end(), end);
    if (reach > furthest) holders.clear();
    furthest = std::max(furthest, reach);
    if (reach == furthest) holders.push_back(rank);
  }
  return holders;
}

template <typename Rank>
std::vector<HeadRange> HeadsOf(const std::vector<Rank>& ranks) {
  std::vector<HeadRange> heads;
  std::ranges::transform(ranks, std::back_inserter(heads), &Rank::heads);
  return heads;
}

template <typename Map>
auto FindValue(Map& map, LeaseId lease) {
  return std::ranges::find(map, lease, &Map::value_type::second);
}

}  // namespace

std::vector<TransferPiece> PlanPieces(std::span<const HeadRange> ranks,
                                      std::span<const HeadRange> peer_ranks) {
  std::vector<TransferPiece> pieces;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const int64_t end = ranks[rank].end();
    for (int32_t head = ranks[rank].first; head < end; head += pieces.back().heads.count) {
      const std::vector<int> holders = FindBestHolders(peer_ranks, head, end);
      if (holders.empty()) return {};
      const bool has_twin = std::ranges::find(holders, rank) != holders.end();
      const int peer_rank = has_twin ? rank : holders[rank % holders.size()];
      const auto count = static_cast<int32_t>(std::min(peer_ranks[peer_rank].end(), end) - head);
      pieces.push_back({rank, peer_rank, {head, count}});
    }
  }
  return pieces;
}

void GroupTransfer::Fetch(FetchOrder order) {
  const std::vector<RankAddress> peers = DecodeRankAddresses(std::exchange(order.peer_address, {}));
  const std::vector<TransferPiece> pieces = PlanPieces(HeadsOf(ranks_), HeadsOf(peers));
  const std::lock_guard lock(mutex_);
  if (pieces.empty()) {
    on_event_(FetchDone{.lease = order.lease,
                        .status = absl::UnavailableError(
                            "The peer's transfer address is damaged, or of another version")});
    return;
  }
  fetches_[order.lease] = {.lease = order.lease,
                           .num_blocks = static_cast<int>(order.blocks.size())};
  for (const TransferPiece& piece : pieces) {
    const Rank& rank = ranks_[piece.rank];
    const RankAddress& peer = peers[piece.peer_rank];
    FetchOrder part = order;
    part.lease = NewLeaseId();
    part.peer_address = peer.address;
    part.heads = rank.heads == peer.heads ? std::nullopt : std::optional(piece.heads);
    part.secondary = &piece != &pieces.front();
    incoming_[{piece.rank, part.lease}] = order.lease;
    rank.agent->Fetch(std::move(part));
  }
}

void GroupTransfer::Cancel(LeaseId lease) {
  const std::lock_guard lock(mutex_);
  CancelPieces(lease);
}

void GroupTransfer::CancelPieces(LeaseId lease) {
  for (const auto& [piece, owner] : incoming_) {
    if (owner == lease) ranks_[piece.first].agent->Cancel(piece.second);
  }
}

void GroupTransfer::Pinned(LeaseId lease, std::vector<int32_t> blocks) {
  const std::lock_guard lock(mutex_);
  const auto pin = FindValue(outgoing_, lease);
  CHECK(pin != outgoing_.end());
  const auto [rank, rank_lease] = pin->first;
  ranks_[rank].agent->Pinned(rank_lease, std::move(blocks));
}

void GroupTransfer::On(int rank, TransferEvent event) {
  const std::lock_guard lock(mutex_);
  std::visit([&](auto& kind) { Handle(rank, std::move(kind)); }, event);
}

void GroupTransfer::Handle(int rank, PinBlocks pin) {
  CHECK(outgoing_.try_emplace({rank, pin.lease}, next_pin_).second);
  pin.lease = next_pin_++;
  on_event_(std::move(pin));
}

void GroupTransfer::Handle(int rank, UnpinBlocks unpin) {
  const RankLease piece = {rank, unpin.lease};
  unpin.lease = outgoing_.at(piece);
  outgoing_.erase(piece);
  on_event_(unpin);
}

void GroupTransfer::Handle(int rank, const FetchDone& piece) {
  const LeaseId lease = incoming_.at({rank, piece.lease});
  incoming_.erase({rank, piece.lease});
  FetchDone& done = fetches_.at(lease);
  done.num_blocks = std::min(done.num_blocks, piece.num_blocks);
  done.seconds = std::max(done.seconds, piece.seconds);
  // Blocks that lack some heads are of no use.
  if (done.status.ok() && !piece.status.ok()) CancelPieces(lease);
  done.status.Update(piece.status);
  if (FindValue(incoming_, lease) == incoming_.end()) {
    on_event_(std::move(fetches_.extract(lease).mapped()));
  }
}

}  // namespace baton
