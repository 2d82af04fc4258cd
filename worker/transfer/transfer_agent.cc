#include "worker/transfer/transfer_agent.h"

#include <sys/random.h>

#include <deque>
#include <future>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <utility>

#include "absl/functional/overload.h"
#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/transfer/ucx_transport.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

// The same memory as a pool whose blocks are tiles, each the keys or the values of one head. So
// the op that copies blocks also copies heads, as [block][key, value][head][layer][tile].
KvPool AsTiles(KvPool pool, const HeadRange& held) {
  pool.num_blocks *= 2 * held.count;
  pool.layer_block_bytes /= 2 * held.count;
  return pool;
}

std::vector<int32_t> TilesOf(std::span<const int32_t> blocks, const HeadRange& held,
                             const HeadRange& wanted) {
  std::vector<int32_t> tiles;
  for (const int32_t block : blocks) {
    for (const int32_t half : {2 * block, 2 * block + 1}) {
      const int32_t first = half * held.count + wanted.first - held.first;
      for (int32_t head = 0; head < wanted.count; ++head) tiles.push_back(first + head);
    }
  }
  return tiles;
}

class Agent final : public TransferAgent {
 public:
  Agent(TransferOptions options, int staging_blocks)
      : options_(std::move(options)), staging_blocks_(staging_blocks) {}

  ~Agent() override {
    {
      const std::lock_guard lock(mutex_);
      if (running_) network_->Wake();
      running_ = false;
    }
    if (thread_.joinable()) thread_.join();
  }

  absl::Status Start() {
    std::promise<absl::Status> started;
    std::future<absl::Status> status = started.get_future();
    thread_ = std::thread([this, started = std::move(started)]() mutable {
      const absl::Status opened = Open();
      started.set_value(opened);
      if (opened.ok()) Run();
      network_.reset();  // On this thread, which can use the device.
    });
    return status.get();
  }

  const std::string& address() const override { return address_; }
  std::string transport() const override {
    const std::lock_guard lock(mutex_);
    return transport_;
  }

  void Fetch(FetchOrder order) override {
    Post([this, order = std::move(order)]() mutable {
      handoff_->Fetch(std::move(order), Clock::now());
    });
  }
  void Cancel(LeaseId lease) override {
    Post([this, lease] { handoff_->Cancel(lease, Clock::now()); });
  }
  void Pinned(LeaseId lease, std::vector<int32_t> blocks) override {
    Post([this, lease, blocks = std::move(blocks)]() mutable {
      handoff_->OnPinned(lease, std::move(blocks), Clock::now());
    });
  }

 private:
  using Command = std::function<void()>;

  struct Copy {
    CopyDirection direction = CopyDirection::kOutOfPool;
    int slot = 0;
    std::vector<int32_t> blocks;
    std::optional<HeadRange> heads;
  };

  void Post(Command command) {
    const std::lock_guard lock(mutex_);
    if (!running_) return;
    commands_.push_back(std::move(command));
    network_->Wake();
  }

  // Unset when it is time to stop.
  std::optional<std::vector<Command>> TakeCommands() {
    const std::lock_guard lock(mutex_);
    if (!running_) return std::nullopt;
    return std::exchange(commands_, {});
  }

  absl::Status Open() {
    options_.copier->AttachThread();
    const size_t block_bytes = options_.pool.block_bytes();
    ABSL_ASSIGN_OR_RETURN(network_, UcxTransport::Create({.host = options_.host,
                                                          .staging = options_.staging,
                                                          .block_bytes = block_bytes,
                                                          .staging_blocks = staging_blocks_}));
    address_ = network_->address();
    handoff_.emplace(HandoffConfig{.worker_id = options_.worker_id,
                                   .address = address_,
                                   .identity = options_.identity,
                                   .heads = options_.heads,
                                   .block_bytes = block_bytes,
                                   .staging_blocks = staging_blocks_,
                                   .timeout = options_.timeout});
    const std::lock_guard lock(mutex_);
    running_ = true;
    return absl::OkStatus();
  }

  void Run() {
    while (const std::optional<std::vector<Command>> commands = TakeCommands()) {
      for (const Command& command : *commands) command();
      PerformActions();
      PollNetwork();
      handoff_->Tick(Clock::now());
      PerformActions();
      if (copies_.empty()) {
        network_->Wait(handoff_->next_tick());
      } else {
        // One at a time, so that each chunk is on its way while the next is copied.
        RunCopy();
      }
    }
  }

  void PollNetwork() {
    const std::vector<NetworkEvent> events = network_->Poll();
    if (events.empty()) return;
    {
      const std::lock_guard lock(mutex_);
      transport_ = network_->chunk_transport();
    }
    const HandoffTime now = Clock::now();
    const absl::Overload deliver{
        [&](const MessageArrived& message) { handoff_->OnMessage(message.bytes, now); },
        [&](const ChunkArrived& chunk) {
          handoff_->OnChunk(chunk.ticket, chunk.header, chunk.num_bytes, now);
        },
        [&](const ChunkSent& chunk) { handoff_->OnChunkSent(chunk.slot, chunk.status, now); },
        [&](const ChunkReceived& chunk) {
          handoff_->OnChunkReceived(chunk.slot, chunk.status, now);
        },
        [&](const PeerFailed& failed) { handoff_->OnPeerError(failed.peer, failed.status, now); },
    };
    for (const NetworkEvent& event : events) std::visit(deliver, event);
  }

  void PerformActions() {
    const absl::Overload perform{
        [&](PinBlocks& pin) { options_.on_event(std::move(pin)); },
        [&](UnpinBlocks& unpin) { options_.on_event(unpin); },
        [&](FetchDone& done) { options_.on_event(std::move(done)); },
        [&](GatherBlocks& gather) {
          copies_.push_back(
              {CopyDirection::kOutOfPool, gather.slot, std::move(gather.blocks), gather.heads});
        },
        [&](ScatterBlocks& scatter) {
          copies_.push_back(
              {CopyDirection::kIntoPool, scatter.slot, std::move(scatter.blocks), scatter.heads});
        },
        [&](auto& network_action) { network_->Perform(std::move(network_action)); },
    };
    for (HandoffAction& action : handoff_->TakeActions()) std::visit(perform, action);
  }

  void RunCopy() {
    const Copy copy = std::move(copies_.front());
    copies_.pop_front();
    const KvPool pool = copy.heads ? AsTiles(options_.pool, options_.heads) : options_.pool;
    char* outside = static_cast<char*>(options_.staging) + copy.slot * options_.pool.block_bytes();
    std::vector<BlockCopy> blocks;
    for (const int32_t block :
         copy.heads ? TilesOf(copy.blocks, options_.heads, *copy.heads) : copy.blocks) {
      blocks.push_back({block, outside});
      outside += pool.block_bytes();
    }
    options_.copier->Copy({pool, copy.direction, blocks});
    if (copy.direction == CopyDirection::kOutOfPool) {
      handoff_->OnGathered(copy.slot, Clock::now());
    } else {
      handoff_->OnScattered(copy.slot, Clock::now());
    }
  }

  const TransferOptions options_;
  const int staging_blocks_;
  std::string address_;

  // The agent's thread alone uses these, except to Wake the network while running_.
  std::unique_ptr<UcxTransport> network_;
  std::optional<Handoff> handoff_;
  std::deque<Copy> copies_;

  mutable std::mutex mutex_;
  bool running_ = false;
  std::vector<Command> commands_;
  std::string transport_;

  std::thread thread_;
};

}  // namespace

LeaseId NewLeaseId() {
  LeaseId lease = 0;
  while (lease == 0) PCHECK(getentropy(&lease, sizeof(lease)) == 0);
  return lease;
}

absl::StatusOr<std::unique_ptr<TransferAgent>> TransferAgent::Create(TransferOptions options) {
  const size_t block_bytes = options.pool.block_bytes();
  const int staging_blocks = static_cast<int>(options.staging_bytes / block_bytes);
  if (staging_blocks < kMinStagingBlocks) {
    return absl::InvalidArgumentError(
        absl::StrCat("The hand-off buffer has ", options.staging_bytes, " bytes, but must hold ",
                     kMinStagingBlocks, " KV blocks of ", block_bytes, " bytes"));
  }
  auto agent = std::make_unique<Agent>(std::move(options), staging_blocks);
  ABSL_RETURN_IF_ERROR(agent->Start());
  return agent;
}

}  // namespace baton
