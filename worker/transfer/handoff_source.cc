#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "worker/transfer/handoff_ends.h"

namespace baton {
namespace {

std::optional<HeadRange> PartOf(const WireRequest& request) {
  return request.whole_blocks ? std::nullopt : std::optional(request.heads);
}

std::string Describe(const HeadRange& heads) {
  return absl::StrCat(heads.first, " to ", heads.end() - 1);
}

// Why the request must be refused, if it must.
std::optional<std::string> FindMismatch(const HandoffContext& context, const WireRequest& request) {
  const HandoffConfig& own = context.config;
  const bool has_part = !request.whole_blocks && own.heads.Contains(request.heads);
  struct Field {
    std::string_view name;
    std::string own;
    std::string requested;
  };
  const Field fields[] = {
      {"model", own.identity.model(), request.identity.model()},
      {"dtype", own.identity.dtype(), request.identity.dtype()},
      {"layout", own.identity.layout(), request.identity.layout()},
      {"range of heads", Describe(has_part ? request.heads : own.heads), Describe(request.heads)},
      {"block_bytes", absl::StrCat(context.BlockBytes(PartOf(request))),
       absl::StrCat(request.block_bytes)},
      {"worker_id", own.worker_id, request.source_worker_id},
  };
  for (const Field& field : fields) {
    if (field.own == field.requested) continue;
    return absl::StrCat("its ", field.name, " is \"", absl::CHexEscape(field.own), "\", not \"",
                        absl::CHexEscape(field.requested), "\"");
  }
  return std::nullopt;
}

}  // namespace

void HandoffSource::OnRequest(LeaseId lease, WireRequest request) {
  if (transfers_.contains(lease) || request.max_chunk_blocks == 0) return;
  if (std::optional<std::string> mismatch = FindMismatch(context_, request)) {
    context_.Send(request.reply_address, lease, WireRefusal{*std::move(mismatch)});
    return;
  }
  transfers_[lease] = {
      .peer = std::move(request.reply_address),
      .heads = PartOf(request),
      .secondary = request.secondary,
      .num_requested = static_cast<int>(request.hashes.size()),
      .chunk_blocks = std::min(request.max_chunk_blocks, context_.slots.max_chunk_blocks()),
  };
  context_.actions.emplace_back(PinBlocks{lease, std::move(request.hashes)});
}

void HandoffSource::OnPinned(LeaseId lease, std::vector<int32_t> blocks) {
  Transfer& transfer = transfers_.at(lease);
  const int num_blocks = static_cast<int>(blocks.size());
  CHECK(!transfer.blocks);
  CHECK_LE(num_blocks, transfer.num_requested);
  transfer.blocks = std::move(blocks);
  if (!transfer.abandoned) {
    context_.Send(transfer.peer, lease, WireOffer{num_blocks});
    if (num_blocks > 0) queue_.push_back(lease);
  }
  Settle(lease);
}

void HandoffSource::StartChunks() {
  while (!queue_.empty()) {
    const LeaseId lease = queue_.front();
    Transfer& transfer = transfers_.at(lease);
    const int num_left = static_cast<int>(transfer.blocks->size()) - transfer.next_block;
    const int num_blocks = std::min(num_left, transfer.chunk_blocks);
    // Smaller chunks do not overtake this one, or they could starve it.
    const std::optional<int> slot = context_.slots.TakeForSend(num_blocks);
    if (!slot) return;

    chunks_[*slot] = {lease, {transfer.next_block, num_blocks}};
    const auto first = transfer.blocks->begin() + transfer.next_block;
    context_.actions.emplace_back(GatherBlocks{*slot, {first, first + num_blocks}, transfer.heads});
    transfer.next_block += num_blocks;
    ++transfer.num_gathering;
    queue_.pop_front();
    if (num_blocks < num_left) queue_.push_back(lease);
  }
}

void HandoffSource::OnGathered(int slot) {
  const auto [lease, range] = chunks_.at(slot);
  Transfer& transfer = transfers_.at(lease);
  --transfer.num_gathering;
  if (transfer.abandoned) {
    context_.slots.Release(slot, range.num_blocks);
    chunks_.erase(slot);
  } else {
    ++transfer.num_sending;
    transfer.deadline = context_.NewDeadline();
    const size_t num_bytes = range.num_blocks * context_.BlockBytes(transfer.heads);
    context_.actions.emplace_back(
        SendChunk{transfer.peer, EncodeWire({lease, range}), slot, range.num_blocks, num_bytes});
  }
  Settle(lease);
}

std::optional<PeerFailure> HandoffSource::OnChunkSent(int slot, const absl::Status& status) {
  const auto [lease, range] = chunks_.at(slot);
  context_.slots.Release(slot, range.num_blocks);
  chunks_.erase(slot);

  Transfer& transfer = transfers_.at(lease);
  --transfer.num_sending;
  transfer.deadline = context_.NewDeadline();
  std::optional<PeerFailure> failure;
  if (!transfer.abandoned) {
    if (status.ok()) {
      transfer.num_blocks_sent += range.num_blocks;
      context_.Send(transfer.peer, lease, WireSeal{range.first_block});
    } else {
      failure = {transfer.peer, status};
    }
  }
  Settle(lease);
  return failure;
}

void HandoffSource::OnCancel(LeaseId lease) {
  if (transfers_.contains(lease)) Abandon(lease);
}

void HandoffSource::OnPeerQueued(LeaseId lease) {
  const auto found = transfers_.find(lease);
  if (found != transfers_.end()) found->second.deadline = context_.NewDeadline();
}

void HandoffSource::EndAllWith(std::string_view peer) {
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    auto& [lease, transfer] = *next++;  // Abandon may erase it.
    if (transfer.peer != peer) continue;
    transfer.disconnected = true;
    Abandon(lease);
  }
}

void HandoffSource::Abandon(LeaseId lease) {
  transfers_.at(lease).abandoned = true;
  std::erase(queue_, lease);
  Settle(lease);
}

void HandoffSource::Settle(LeaseId lease) {
  const Transfer& transfer = transfers_.at(lease);
  if (!transfer.blocks || transfer.num_gathering > 0 || transfer.num_sending > 0) return;
  if (!transfer.abandoned && transfer.next_block < std::ssize(*transfer.blocks)) return;
  context_.actions.emplace_back(
      UnpinBlocks{lease, transfer.secondary ? 0 : transfer.num_blocks_sent});
  transfers_.erase(lease);
}

void HandoffSource::ReportQueued() {
  for (const auto& [lease, transfer] : transfers_) {
    if (transfer.queued()) context_.Send(transfer.peer, lease, WireSourceQueued{});
  }
}

}  // namespace baton
