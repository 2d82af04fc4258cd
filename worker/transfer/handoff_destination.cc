#include <algorithm>
#include <chrono>
#include <iterator>
#include <span>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "worker/transfer/handoff_ends.h"

namespace baton {

void HandoffDestination::Fetch(FetchOrder order) {
  CHECK_EQ(order.hashes.size(), order.blocks.size());
  CHECK(!transfers_.contains(order.lease)) << "A lease was used twice";
  CHECK(!order.heads || context_.config.heads.Contains(*order.heads));
  const size_t num_blocks = order.blocks.size();
  if (num_blocks == 0) {
    context_.actions.emplace_back(FetchDone{.lease = order.lease});
    return;
  }
  context_.Send(order.peer_address, order.lease,
                WireRequest{
                    .reply_address = context_.config.address,
                    .source_worker_id = std::move(order.peer_worker_id),
                    .identity = context_.config.identity,
                    .block_bytes = context_.BlockBytes(order.heads),
                    .max_chunk_blocks = context_.slots.max_chunk_blocks(),
                    .hashes = std::move(order.hashes),
                    .heads = order.heads.value_or(context_.config.heads),
                    .whole_blocks = !order.heads,
                    .secondary = order.secondary,
                });
  transfers_[order.lease] = {
      .peer = std::move(order.peer_address),
      .heads = order.heads,
      .block_ids = std::move(order.blocks),
      .blocks = std::vector<Block>(num_blocks),
      .start = context_.now,
      .deadline = context_.NewDeadline(),
  };
}

void HandoffDestination::Cancel(LeaseId lease) {
  const Transfer* transfer = FindLive(lease);
  if (transfer == nullptr) return;
  context_.Send(transfer->peer, lease, WireCancel{});
  End(lease, absl::CancelledError("The hand-off was cancelled"));
  Settle(lease);
}

void HandoffDestination::OnOffer(LeaseId lease, int num_blocks) {
  Transfer* transfer = FindLive(lease);
  if (transfer == nullptr || transfer->num_offered) return;
  if (num_blocks > std::ssize(transfer->blocks)) return;
  transfer->num_offered = num_blocks;
  transfer->deadline = context_.NewDeadline();
  Settle(lease);
}

void HandoffDestination::OnRefusal(LeaseId lease, std::string_view reason) {
  if (FindLive(lease) == nullptr) return;
  End(lease,
      absl::FailedPreconditionError(absl::StrCat("The peer refused the hand-off: ", reason)));
  Settle(lease);
}

void HandoffDestination::OnChunk(uint64_t ticket, LeaseId lease, WireChunk range,
                                 size_t num_bytes) {
  Transfer* transfer = FindLive(lease);
  const auto fits = [&] {
    const int limit = transfer->num_offered.value_or(static_cast<int>(transfer->blocks.size()));
    return range.num_blocks > 0 && range.num_blocks <= context_.slots.max_chunk_blocks() &&
           range.first_block <= limit - range.num_blocks &&
           num_bytes == range.num_blocks * context_.BlockBytes(transfer->heads);
  };
  const auto blocks = [&] {
    return std::span(transfer->blocks).subspan(range.first_block, range.num_blocks);
  };
  if (transfer == nullptr || !fits() || std::ranges::any_of(blocks(), &Block::claimed)) {
    context_.actions.emplace_back(DropChunk{ticket});
    return;
  }
  for (Block& block : blocks()) block.claimed = true;
  ++transfer->num_waiting;
  transfer->deadline = context_.NewDeadline();
  waiting_.push_back({ticket, lease, range});
}

void HandoffDestination::StartChunks() {
  while (!waiting_.empty()) {
    const Chunk chunk = waiting_.front();
    const std::optional<int> slot = context_.slots.TakeForReceive(chunk.range.num_blocks);
    if (!slot) return;
    waiting_.pop_front();
    chunks_[*slot] = chunk;

    Transfer& transfer = transfers_.at(chunk.lease);
    --transfer.num_waiting;
    ++transfer.num_slots;
    transfer.deadline = context_.NewDeadline();
    const int num_blocks = chunk.range.num_blocks;
    context_.actions.emplace_back(ReceiveChunk{chunk.ticket, transfer.peer, *slot, num_blocks,
                                               num_blocks * context_.BlockBytes(transfer.heads)});
  }
}

std::optional<PeerFailure> HandoffDestination::OnChunkReceived(int slot,
                                                               const absl::Status& status) {
  Chunk& chunk = chunks_.at(slot);
  CHECK(chunk.stage == Stage::kReceiving);
  const LeaseId lease = chunk.lease;
  Transfer& transfer = transfers_.at(lease);
  transfer.deadline = context_.NewDeadline();
  std::optional<PeerFailure> failure;
  if (!transfer.result && !status.ok()) failure = {transfer.peer, status};
  if (transfer.result || failure) {
    ReleaseSlot(slot);
  } else {
    chunk.stage = Stage::kUnsealed;
  }
  Settle(lease);
  return failure;
}

void HandoffDestination::OnSeal(LeaseId lease, int first_block) {
  Transfer* transfer = FindLive(lease);
  if (transfer == nullptr || first_block >= std::ssize(transfer->blocks)) return;
  transfer->blocks[first_block].sealed = true;
  Settle(lease);
}

void HandoffDestination::OnScattered(int slot) {
  const Chunk chunk = chunks_.at(slot);
  CHECK(chunk.stage == Stage::kScattering);
  ReleaseSlot(slot);
  Transfer& transfer = transfers_.at(chunk.lease);
  --transfer.num_scattering;
  transfer.deadline = context_.NewDeadline();
  for (int i = 0; i < chunk.range.num_blocks; ++i) {
    transfer.blocks[chunk.range.first_block + i].complete = true;
  }
  int& leading = transfer.num_leading_complete;
  while (leading < std::ssize(transfer.blocks) && transfer.blocks[leading].complete) ++leading;
  Settle(chunk.lease);
}

void HandoffDestination::OnPeerQueued(LeaseId lease) {
  Transfer* transfer = FindLive(lease);
  // The source's queue is no reason for a chunk that is here to keep its slot.
  if (transfer != nullptr && !transfer->receiving()) transfer->deadline = context_.NewDeadline();
}

void HandoffDestination::EndAllWith(std::string_view peer, const absl::Status& status) {
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    auto& [lease, transfer] = *next++;  // Settle may erase it.
    if (transfer.peer != peer) continue;
    transfer.disconnected = true;
    if (!transfer.result) End(lease, status);
    Settle(lease);
  }
}

HandoffDestination::Transfer* HandoffDestination::FindLive(LeaseId lease) {
  const auto found = transfers_.find(lease);
  return found == transfers_.end() || found->second.result ? nullptr : &found->second;
}

void HandoffDestination::End(LeaseId lease, absl::Status result) {
  Transfer& transfer = transfers_.at(lease);
  transfer.result = std::move(result);
  for (const Chunk& chunk : waiting_) {
    if (chunk.lease == lease) context_.actions.emplace_back(DropChunk{chunk.ticket});
  }
  std::erase_if(waiting_, [&](const Chunk& chunk) { return chunk.lease == lease; });
  transfer.num_waiting = 0;
  for (auto next = chunks_.begin(); next != chunks_.end();) {
    const auto& [slot, chunk] = *next++;  // ReleaseSlot erases it.
    if (chunk.lease == lease && chunk.stage == Stage::kUnsealed) ReleaseSlot(slot);
  }
}

void HandoffDestination::ReleaseSlot(int slot) {
  const Chunk& chunk = chunks_.at(slot);
  --transfers_.at(chunk.lease).num_slots;
  context_.slots.Release(slot, chunk.range.num_blocks);
  chunks_.erase(slot);
}

void HandoffDestination::Settle(LeaseId lease) {
  Transfer& transfer = transfers_.at(lease);
  for (auto& [slot, chunk] : chunks_) {
    if (chunk.lease != lease || chunk.stage != Stage::kUnsealed) continue;
    if (!transfer.blocks[chunk.range.first_block].sealed) continue;
    chunk.stage = Stage::kScattering;
    ++transfer.num_scattering;
    const auto first = transfer.block_ids.begin() + chunk.range.first_block;
    context_.actions.emplace_back(
        ScatterBlocks{slot, {first, first + chunk.range.num_blocks}, transfer.heads});
  }

  const bool has_all =
      transfer.num_offered && transfer.num_leading_complete >= *transfer.num_offered;
  if (has_all && !transfer.result) End(lease, absl::OkStatus());
  if (!transfer.result || transfer.num_scattering > 0) return;
  if (!std::exchange(transfer.reported, true)) {
    const std::chrono::duration<double> elapsed = context_.now - transfer.start;
    context_.actions.emplace_back(
        FetchDone{lease, transfer.num_leading_complete, *transfer.result, elapsed.count()});
  }
  if (transfer.num_slots == 0) transfers_.erase(lease);
}

void HandoffDestination::ReportQueued() {
  for (const auto& [lease, transfer] : transfers_) {
    if (transfer.queued()) context_.Send(transfer.peer, lease, WireDestinationQueued{});
  }
}

}  // namespace baton
