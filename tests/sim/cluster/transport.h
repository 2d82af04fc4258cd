// A worker's transfer thread: runs the real hand-off protocol over a simulated UCX and block
// copier.
//
// It is as unkind as the protocol's contract allows. A chunk is read from the sender's staging
// buffer when it arrives, even if the sender has given it up since, and a receive that fails leaves
// rubbish in its slot.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "tests/sim/cluster/scenario.h"
#include "tests/sim/cluster/world.h"
#include "tests/sim/model/fake_model.h"
#include "worker/engine/handoff_table.h"
#include "worker/transfer/handoff.h"
#include "worker/transfer/transfer_agent.h"

namespace baton::sim {

class Transport final : public TransferPort {
 public:
  // By address, those of dead workers included.
  using Directory = std::map<std::string, Transport*>;

  // `worker_id` is also its address.
  Transport(World& world, Process& process, Directory& directory, const std::string& worker_id,
            const WorkerSpec& spec, FakeDevice& device,
            std::function<void(TransferEvent)> on_event);

  LeaseId NewLease() override { return world_.random().Next(); }
  void Fetch(FetchOrder order) override;
  void Cancel(LeaseId lease) override;
  void Pinned(LeaseId lease, std::vector<int32_t> blocks) override;
  std::string transport() const override { return "simulated"; }

  // Whether no transfer, staging slot or chunk is left.
  bool idle() const;

 private:
  struct Chunk {
    Transport* sender = nullptr;
    Transport* receiver = nullptr;
    int sender_slot = 0;
    int receiver_slot = 0;
    int num_blocks = 0;
  };
  using ChunkPtr = std::shared_ptr<Chunk>;

  // Makes a call on the protocol, then carries out its actions.
  template <typename Call>
  Event Step(Call call);
  void RunActions();
  void Run(const PinBlocks& pin) { on_event_(pin); }
  void Run(const UnpinBlocks& unpin) { on_event_(unpin); }
  void Run(const FetchDone& done);
  void Run(const GatherBlocks& gather);
  void Run(const ScatterBlocks& scatter);
  void Run(const SendMessage& message);
  void Run(const SendChunk& send);
  void Run(const ReceiveChunk& receive);
  void Run(const DropChunk& drop);
  void Run(const Disconnect& disconnect);

  // Runs `event` in the other's process, unless it is lost on the way.
  void Carry(Transport& to, Event event);
  void OnChunkData(const ChunkPtr& chunk);
  void AnswerSend(const ChunkPtr& chunk, const absl::Status& status);
  void OnBroken(const Transport& peer);
  void BreakOff(const Transport& peer);
  void RequireUnused(const std::vector<int32_t>& blocks, bool by_readers);
  Duration CopyTime() { return world_.random().Skewed(10us, spec_.copy_time); }
  ChunkPtr TakeTicket(uint64_t ticket);

  World& world_;
  Process& process_;
  const Directory& directory_;
  const std::string address_;
  const WorkerSpec spec_;
  FakeDevice& device_;
  const std::function<void(TransferEvent)> on_event_;

  Handoff handoff_;
  Pipe from_engine_;
  Alarm alarm_;
  std::vector<FakeBlock> staging_;
  uint64_t next_ticket_ = 1;
  // Chunks that have been announced, and neither received nor dropped.
  std::map<uint64_t, ChunkPtr> tickets_;
  // Those that are owed an answer.
  std::vector<ChunkPtr> sends_;
  std::vector<ChunkPtr> receives_;
};

}  // namespace baton::sim
