#include "worker/transfer/handoff.h"

#include <algorithm>
#include <utility>

#include "absl/functional/overload.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "worker/transfer/handoff_ends.h"
#include "worker/transfer/handoff_wire.h"

namespace baton {
namespace {

// Reports of queued transfers per timeout: a peer still waits if two in a row come late.
constexpr int kReportsPerTimeout = 4;

}  // namespace

std::optional<int> StagingSlots::TakeForSend(int num_blocks) {
  int run = 0;
  for (int block = 0; block < size() - max_chunk_blocks(); ++block) {
    run = used_[block] ? 0 : run + 1;
    if (run < num_blocks) continue;
    const int slot = block + 1 - num_blocks;
    std::fill_n(used_.begin() + slot, num_blocks, true);
    return slot;
  }
  return std::nullopt;
}

std::optional<int> StagingSlots::TakeForReceive(int num_blocks) {
  int run = 0;
  for (int block = size() - 1; block >= max_chunk_blocks(); --block) {
    run = used_[block] ? 0 : run + 1;
    if (run < num_blocks) continue;
    std::fill_n(used_.begin() + block, num_blocks, true);
    return block;
  }
  return std::nullopt;
}

void StagingSlots::Release(int slot, int num_blocks) {
  std::fill_n(used_.begin() + slot, num_blocks, false);
}

struct Handoff::State {
  // Brackets an event: sets the time, and afterwards hands out the slots that the event freed.
  class Event {
   public:
    Event(State& state, HandoffTime now) : state_(state) {
      state.context.now = now;
      if (state.idle()) state.ScheduleReport();
    }
    ~Event() {
      state_.destination.StartChunks();
      state_.source.StartChunks();
    }

   private:
    State& state_;
  };

  explicit State(HandoffConfig config) : context{.slots = StagingSlots(config.staging_blocks)} {
    context.config = std::move(config);
  }

  bool idle() const { return source.idle() && destination.idle(); }
  void ScheduleReport() { next_report = context.now + context.config.timeout / kReportsPerTimeout; }

  // Ending a stuck send or receive takes closing the connection, which all its transfers share.
  void BreakOff(const std::string& peer, const absl::Status& result) {
    context.actions.emplace_back(Disconnect{peer});
    source.EndAllWith(peer);
    destination.EndAllWith(peer, result);
  }
  void OnFailure(const std::optional<PeerFailure>& failure) {
    if (!failure) return;
    BreakOff(failure->peer, absl::UnavailableError(absl::StrCat(
                                "The connection to the peer failed: ", failure->status.message())));
  }
  std::optional<std::string> FindStalledPeer() const {
    const std::optional<std::string> peer = source.FindStalledPeer();
    return peer ? peer : destination.FindStalledPeer();
  }

  HandoffContext context;
  HandoffSource source{&context};
  HandoffDestination destination{&context};
  HandoffTime next_report;
};

Handoff::Handoff(HandoffConfig config) {
  CHECK_GE(config.staging_blocks, kMinStagingBlocks);
  CHECK_GT(config.timeout.count(), 0);
  state_ = std::make_unique<State>(std::move(config));
}

Handoff::~Handoff() = default;

void Handoff::Fetch(FetchOrder order, HandoffTime now) {
  const State::Event event(*state_, now);
  state_->destination.Fetch(std::move(order));
}

void Handoff::Cancel(LeaseId lease, HandoffTime now) {
  const State::Event event(*state_, now);
  state_->destination.Cancel(lease);
}

void Handoff::OnPinned(LeaseId lease, std::vector<int32_t> blocks, HandoffTime now) {
  const State::Event event(*state_, now);
  state_->source.OnPinned(lease, std::move(blocks));
}

void Handoff::OnGathered(int slot, HandoffTime now) {
  const State::Event event(*state_, now);
  state_->source.OnGathered(slot);
}

void Handoff::OnScattered(int slot, HandoffTime now) {
  const State::Event event(*state_, now);
  state_->destination.OnScattered(slot);
}

void Handoff::OnMessage(std::string_view bytes, HandoffTime now) {
  std::optional<WireMessage> message = DecodeWire(bytes);
  if (!message) return;
  const State::Event event(*state_, now);
  const LeaseId lease = message->lease;
  HandoffSource& source = state_->source;
  HandoffDestination& destination = state_->destination;
  std::visit(absl::Overload{
                 [&](WireRequest& request) { source.OnRequest(lease, std::move(request)); },
                 [&](WireCancel) { source.OnCancel(lease); },
                 [&](WireDestinationQueued) { source.OnPeerQueued(lease); },
                 [&](WireOffer offer) { destination.OnOffer(lease, offer.num_blocks); },
                 [&](WireRefusal& refusal) { destination.OnRefusal(lease, refusal.reason); },
                 [&](WireChunk) { /* A header is nothing without its chunk. */ },
                 [&](WireSeal seal) { destination.OnSeal(lease, seal.first_block); },
                 [&](WireSourceQueued) { destination.OnPeerQueued(lease); },
             },
             message->body);
}

void Handoff::OnChunk(uint64_t ticket, std::string_view header, size_t num_bytes, HandoffTime now) {
  const State::Event event(*state_, now);
  const std::optional<WireMessage> message = DecodeWire(header);
  if (const auto* range = message ? std::get_if<WireChunk>(&message->body) : nullptr) {
    state_->destination.OnChunk(ticket, message->lease, *range, num_bytes);
  } else {
    state_->context.actions.emplace_back(DropChunk{ticket});
  }
}

void Handoff::OnChunkSent(int slot, const absl::Status& status, HandoffTime now) {
  const State::Event event(*state_, now);
  state_->OnFailure(state_->source.OnChunkSent(slot, status));
}

void Handoff::OnChunkReceived(int slot, const absl::Status& status, HandoffTime now) {
  const State::Event event(*state_, now);
  state_->OnFailure(state_->destination.OnChunkReceived(slot, status));
}

void Handoff::OnPeerError(std::string_view peer, const absl::Status& status, HandoffTime now) {
  const State::Event event(*state_, now);
  state_->OnFailure(PeerFailure{std::string(peer), status});
}

void Handoff::Tick(HandoffTime now) {
  const State::Event event(*state_, now);
  while (const std::optional<std::string> peer = state_->FindStalledPeer()) {
    const std::chrono::duration<double> timeout = state_->context.config.timeout;
    state_->BreakOff(*peer, absl::DeadlineExceededError(absl::StrCat(
                                "The hand-off made no progress for ", timeout.count(), " s")));
  }
  if (now < state_->next_report) return;
  state_->source.ReportQueued();
  state_->destination.ReportQueued();
  state_->ScheduleReport();
}

std::optional<HandoffTime> Handoff::next_tick() const {
  if (idle()) return std::nullopt;
  return std::min(
      {state_->next_report, state_->source.next_deadline(), state_->destination.next_deadline()});
}

std::vector<HandoffAction> Handoff::TakeActions() {
  return std::exchange(state_->context.actions, {});
}

bool Handoff::idle() const { return state_->idle(); }

}  // namespace baton
