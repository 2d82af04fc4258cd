#include "worker/engine/handoff_table.h"

#include <algorithm>
#include <iterator>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/kv_layout.h"

namespace baton {

void HandoffTable::Fetch(SessionId session, const v1::Fetch& fetch, HandoffTime now) {
  const FetchKey key = {session, fetch.fetch_id()};
  const absl::Status allowed = CheckFetch(key);
  const absl::StatusOr<std::vector<BlockHash>> hashes =
      allowed.ok() ? ParseFetch(fetch, model_) : allowed;
  if (!hashes.ok()) {
    Refuse(key, hashes.status());
    return;
  }

  // A lease is extended by a new hold, which finds the old one's blocks cached.
  const Hold& hold = scheduler_.Reserve(*hashes);
  Release(key);
  Lease& lease = leases_[key] = {.hold = &hold, .expiry = now + lease_time_};
  absl::Status status;
  if (hold.blocks.size() < hashes->size()) {
    status = absl::ResourceExhaustedError(absl::StrCat(
        "the KV cache has room for ", hold.blocks.size(), " of the ", hashes->size(), " blocks"));
  }
  if (hold.num_filled == std::ssize(hold.blocks)) {
    AddResult(key, status);
    return;
  }

  lease.transfer = port_->NewLease();
  FetchOrder order = {.lease = *lease.transfer,
                      .peer_worker_id = fetch.peer_worker_id(),
                      .peer_address = fetch.peer_address(),
                      .hashes = {hold.hashes.begin() + hold.num_filled, hold.hashes.end()},
                      .blocks = {hold.blocks.begin() + hold.num_filled, hold.blocks.end()}};
  const StepNumber after_step = scheduler_.LastStepOn(order.blocks);
  transfers_[*lease.transfer] = {.hold = &hold,
                                 .owner = key,
                                 .order = std::move(order),
                                 .after_step = after_step,
                                 .status = std::move(status)};
  StartReady();
}

absl::Status HandoffTable::CheckFetch(const FetchKey& key) const {
  if (port_ == nullptr) return absl::FailedPreconditionError("hand-off is off on this worker");
  if (const auto lease = leases_.find(key); lease != leases_.end() && lease->second.transfer) {
    return absl::InvalidArgumentError(absl::StrCat("fetch_id ", key.second, " is in use"));
  }
  return absl::OkStatus();
}

void HandoffTable::Refuse(const FetchKey& key, const absl::Status& status) {
  AddResult(key, status);
}

v1::FetchResult& HandoffTable::AddResult(const FetchKey& key, const absl::Status& status) {
  v1::FetchResult& result = results_.emplace_back(key.first, v1::FetchResult()).second;
  result.set_fetch_id(key.second);
  if (const auto lease = leases_.find(key); lease != leases_.end()) {
    result.set_num_tokens(lease->second.hold->num_filled * kBlockSize);
  }
  if (!status.ok()) {
    *result.mutable_error() = ToSequenceError(status);
    ++counters_.fetches_failed;
  }
  return result;
}

std::optional<HoldId> HandoffTable::FindHold(const FetchKey& key) const {
  const auto lease = leases_.find(key);
  if (lease == leases_.end()) return std::nullopt;
  return lease->second.hold->id;
}

void HandoffTable::Consume(const FetchKey& key) {
  if (const auto lease = leases_.find(key); lease != leases_.end() && lease->second.transfer) {
    AddResult(key, absl::CancelledError("its sequence was submitted before its blocks had come"));
  }
  Release(key);
}

void HandoffTable::Release(const FetchKey& key) {
  const auto node = leases_.extract(key);
  if (!node) return;
  const Lease& lease = node.mapped();
  if (lease.transfer) {
    Transfer& transfer = transfers_.at(*lease.transfer);
    if (!transfer.order) {
      transfer.owner.reset();
      port_->Cancel(*lease.transfer);
      return;
    }
    transfers_.erase(*lease.transfer);
  }
  scheduler_.Release(lease.hold->id);
}

void HandoffTable::ReleaseAll(SessionId session) {
  for (auto lease = leases_.lower_bound({session, 0});
       lease != leases_.end() && lease->first.first == session;) {
    const FetchKey key = (lease++)->first;
    Release(key);
  }
}

void HandoffTable::On(const PinBlocks& pin, HandoffTime /*now*/) {
  const Hold& hold = scheduler_.Pin(pin.hashes);
  CHECK(pins_.try_emplace(pin.lease, Pin{&hold, scheduler_.LastStepOn(hold.blocks)}).second);
  StartReady();
}

void HandoffTable::On(const UnpinBlocks& unpin, HandoffTime /*now*/) {
  scheduler_.Release(pins_.at(unpin.lease).hold->id);
  pins_.erase(unpin.lease);
  counters_.blocks_sent += unpin.num_sent;
  transport_ = port_->transport();
}

void HandoffTable::On(const FetchDone& done, HandoffTime now) {
  const Transfer transfer = std::move(transfers_.at(done.lease));
  transfers_.erase(done.lease);
  scheduler_.Fill(transfer.hold->id, transfer.hold->num_filled + done.num_blocks);
  counters_.blocks_received += done.num_blocks;
  counters_.fetch_seconds += done.seconds;
  transport_ = port_->transport();
  if (!transfer.owner) {
    scheduler_.Release(transfer.hold->id);
    return;
  }
  leases_.at(*transfer.owner) = {.hold = transfer.hold, .expiry = now + lease_time_};
  v1::FetchResult& result =
      AddResult(*transfer.owner, done.status.ok() ? transfer.status : done.status);
  result.set_num_blocks_moved(done.num_blocks);
  result.set_seconds(done.seconds);
}

void HandoffTable::StartReady() {
  const StepNumber committed = scheduler_.num_committed_steps();
  for (auto& [lease, transfer] : transfers_) {
    if (!transfer.order || transfer.after_step > committed) continue;
    port_->Fetch(*std::move(transfer.order));
    transfer.order.reset();
  }
  for (auto& [lease, pin] : pins_) {
    if (!pin.after_step || *pin.after_step > committed) continue;
    port_->Pinned(lease, pin.hold->blocks);
    pin.after_step.reset();
  }
}

void HandoffTable::ExpireLeases(HandoffTime now) {
  std::erase_if(leases_, [&](const auto& entry) {
    const Lease& lease = entry.second;
    if (lease.transfer || lease.expiry > now) return false;
    scheduler_.Release(lease.hold->id);
    return true;
  });
}

std::optional<HandoffTime> HandoffTable::next_expiry() const {
  std::optional<HandoffTime> next;
  for (const auto& [key, lease] : leases_) {
    if (!lease.transfer) next = std::min(lease.expiry, next.value_or(lease.expiry));
  }
  return next;
}

void HandoffTable::CheckInvariants() const {
  int64_t num_holds = std::ssize(pins_) + std::ssize(transfers_);
  for (const auto& [key, lease] : leases_) {
    num_holds += !lease.transfer;
    if (lease.transfer) CHECK(transfers_.at(*lease.transfer).owner == key);
  }
  for (const auto& [id, transfer] : transfers_) {
    CHECK(transfer.owner ? leases_.at(*transfer.owner).transfer == id : !transfer.order);
  }
  CHECK_EQ(num_holds, scheduler_.num_holds());
}

}  // namespace baton
