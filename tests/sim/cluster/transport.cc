#include "tests/sim/cluster/transport.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace baton::sim {
namespace {

absl::Status Broken() { return absl::UnavailableError("the connection broke"); }

}  // namespace

template <typename Call>
Event Transport::Step(Call call) {
  return [this, call = std::move(call)] {
    call(world_.now());
    RunActions();
  };
}

Transport::Transport(World& world, Process& process, Directory& directory,
                     const std::string& worker_id, const WorkerSpec& spec, FakeDevice& device,
                     std::function<void(TransferEvent)> on_event)
    : world_(world),
      process_(process),
      directory_(directory),
      address_(worker_id),
      spec_(spec),
      device_(device),
      on_event_(std::move(on_event)),
      handoff_({.worker_id = worker_id,
                .address = worker_id,
                .identity = spec.identity,
                .block_bytes = sizeof(FakeBlock),
                .staging_blocks = spec.staging_blocks,
                .timeout = spec.handoff_timeout}),
      from_engine_(world, process.host(), process),
      alarm_(process, Step([this](TimePoint now) { handoff_.Tick(now); })),
      staging_(spec.staging_blocks) {
  directory[address_] = this;
}

void Transport::Fetch(FetchOrder order) {
  from_engine_.Send(
      Step([this, order = std::move(order)](TimePoint now) { handoff_.Fetch(order, now); }));
}

void Transport::Cancel(LeaseId lease) {
  from_engine_.Send(Step([this, lease](TimePoint now) { handoff_.Cancel(lease, now); }));
}

void Transport::Pinned(LeaseId lease, std::vector<int32_t> blocks) {
  from_engine_.Send(Step([this, lease, blocks = std::move(blocks)](TimePoint now) {
    handoff_.OnPinned(lease, blocks, now);
  }));
}

bool Transport::idle() const {
  return handoff_.idle() && tickets_.empty() && sends_.empty() && receives_.empty();
}

void Transport::RunActions() {
  for (const HandoffAction& action : handoff_.TakeActions()) {
    std::visit([this](const auto& kind) { Run(kind); }, action);
  }
  alarm_.Set(handoff_.next_tick());
}

void Transport::Run(const FetchDone& done) {
  world_.Count(absl::StrCat("transfer ended ", absl::StatusCodeToString(done.status.code())));
  world_.Trace(process_.host(),
               absl::StrCat("fetched ", done.num_blocks, " blocks: ", done.status));
  on_event_(done);
}

void Transport::Run(const GatherBlocks& gather) {
  RequireUnused(gather.blocks, /*by_readers=*/false);
  process_.After(CopyTime(), Step([this, gather](TimePoint now) {
                   RequireUnused(gather.blocks, /*by_readers=*/false);
                   int slot = gather.slot;
                   for (const BlockId id : gather.blocks) staging_.at(slot++) = device_.block(id);
                   handoff_.OnGathered(gather.slot, now);
                 }));
}

void Transport::Run(const ScatterBlocks& scatter) {
  RequireUnused(scatter.blocks, /*by_readers=*/true);
  process_.After(CopyTime(), Step([this, scatter](TimePoint now) {
                   RequireUnused(scatter.blocks, /*by_readers=*/true);
                   int slot = scatter.slot;
                   for (const BlockId id : scatter.blocks) {
                     device_.block(id) = staging_.at(slot++);
                     if (spec_.sabotaged) device_.block(id).second_layer[0] ^= 1;
                   }
                   handoff_.OnScattered(scatter.slot, now);
                 }));
}

void Transport::Run(const SendMessage& message) {
  world_.Trace(process_.host(), absl::StrCat("transfer message to ", message.peer), message.bytes);
  Transport* peer = directory_.at(message.peer);
  Carry(*peer, peer->Step([peer, bytes = message.bytes](TimePoint now) {
    peer->handoff_.OnMessage(bytes, now);
  }));
}

void Transport::Run(const SendChunk& send) {
  world_.Trace(process_.host(), absl::StrCat("chunk to ", send.peer), send.header);
  Transport* peer = directory_.at(send.peer);
  const auto chunk = std::make_shared<Chunk>(Chunk{
      .sender = this, .receiver = peer, .sender_slot = send.slot, .num_blocks = send.num_blocks});
  sends_.push_back(chunk);
  Carry(*peer, peer->Step([peer, chunk, header = send.header](TimePoint now) {
    const uint64_t ticket = peer->next_ticket_++;
    peer->tickets_[ticket] = chunk;
    peer->handoff_.OnChunk(ticket, header, chunk->num_blocks * sizeof(FakeBlock), now);
  }));
}

void Transport::Run(const ReceiveChunk& receive) {
  const ChunkPtr chunk = TakeTicket(receive.ticket);
  CHECK_EQ(receive.num_blocks, chunk->num_blocks);
  chunk->receiver_slot = receive.slot;
  receives_.push_back(chunk);
  for (int index = 0; index < chunk->num_blocks; ++index) {
    staging_.at(receive.slot + index).second_layer.fill(world_.random().Next());
  }
  if (chunk->sender->process_.alive()) {
    chunk->sender->Carry(*this, [this, chunk] { OnChunkData(chunk); });
  }
}

void Transport::Run(const DropChunk& drop) {
  world_.Count("chunks dropped");
  // The sender cannot rely on being told that it was not received.
  AnswerSend(TakeTicket(drop.ticket), world_.random().OneIn(2) ? absl::OkStatus() : Broken());
}

void Transport::Run(const Disconnect& disconnect) {
  world_.Count("transfer disconnects");
  world_.Trace(process_.host(), absl::StrCat("disconnects from ", disconnect.peer));
  Transport* peer = directory_.at(disconnect.peer);
  BreakOff(*peer);
  if (world_.random().OneIn(2)) Carry(*peer, [this, peer] { peer->OnBroken(*this); });
}

void Transport::Carry(Transport& to, Event event) {
  Random& random = world_.random();
  TimePoint arrival = world_.Arrival(process_.host(), to.process_.host());
  if (!to.process_.alive()) {
    if (random.OneIn(2)) process_.At(arrival, [this, &to] { OnBroken(to); });
    return;
  }
  if (world_.transfers_disturbed()) {
    if (random.OneIn(8)) return world_.Count("transfer messages lost");
    if (random.OneIn(4)) arrival += random.Skewed(1ms, 500ms);
  }
  to.process_.At(arrival, std::move(event));
}

void Transport::OnChunkData(const ChunkPtr& chunk) {
  if (std::erase(receives_, chunk) == 0) return;
  const Transport& sender = *chunk->sender;
  if (std::ranges::count(sender.sends_, chunk) == 0) world_.Count("chunks read after their send");
  for (int index = 0; index < chunk->num_blocks; ++index) {
    staging_.at(chunk->receiver_slot + index) = sender.staging_.at(chunk->sender_slot + index);
  }
  AnswerSend(chunk, absl::OkStatus());
  handoff_.OnChunkReceived(chunk->receiver_slot, absl::OkStatus(), world_.now());
  RunActions();
}

void Transport::AnswerSend(const ChunkPtr& chunk, const absl::Status& status) {
  Transport* sender = chunk->sender;
  Carry(*sender, sender->Step([sender, chunk, status](TimePoint now) {
    if (std::erase(sender->sends_, chunk) == 0) return;
    sender->handoff_.OnChunkSent(chunk->sender_slot, status, now);
  }));
}

void Transport::OnBroken(const Transport& peer) {
  BreakOff(peer);
  handoff_.OnPeerError(peer.address_, Broken(), world_.now());
  RunActions();
}

void Transport::BreakOff(const Transport& peer) {
  const auto answer = [this](auto method, int slot) {
    process_.After(world_.random().Skewed(10us, 2ms), Step([this, method, slot](TimePoint now) {
                     (handoff_.*method)(slot, Broken(), now);
                   }));
  };
  for (const ChunkPtr& chunk : std::exchange(sends_, {})) {
    if (chunk->receiver == &peer) {
      answer(&Handoff::OnChunkSent, chunk->sender_slot);
    } else {
      sends_.push_back(chunk);
    }
  }
  for (const ChunkPtr& chunk : std::exchange(receives_, {})) {
    if (chunk->sender == &peer) {
      answer(&Handoff::OnChunkReceived, chunk->receiver_slot);
    } else {
      receives_.push_back(chunk);
    }
  }
}

// Such a race would give wrong output only now and then.
void Transport::RequireUnused(const std::vector<int32_t>& blocks, bool by_readers) {
  for (const BlockId id : blocks) {
    world_.Require(!device_.WillWrite(id) && !(by_readers && device_.WillRead(id)), address_,
                   " copies block ", id, " beside a step that uses it");
  }
}

Transport::ChunkPtr Transport::TakeTicket(uint64_t ticket) {
  const auto node = tickets_.extract(ticket);
  CHECK(!node.empty()) << "ticket " << ticket << " was answered twice";
  return node.mapped();
}

}  // namespace baton::sim
