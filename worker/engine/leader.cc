#include "worker/engine/leader.h"

#include <pthread.h>

#include <optional>
#include <span>
#include <utility>

#include "worker/engine/rank_messages.h"
#include "worker/group/rank_group.h"

namespace baton {
namespace {

// The agent of another rank.
class RemoteAgent final : public TransferCommands {
 public:
  RemoteAgent(RankGroup& group, int rank, const Executor& executor)
      : group_(group), rank_(rank), executor_(executor) {}

  void Fetch(FetchOrder order) override {
    ranks::Message message;
    WriteFetch(order, *BeginOnBlocks(order.lease, message).mutable_fetch());
    group_.Send(rank_, message);
  }

  // From any thread.
  void Cancel(LeaseId lease) override {
    ranks::Message message;
    message.mutable_command()->set_lease(lease);
    message.mutable_command()->set_cancel(true);
    group_.Send(rank_, message);
  }

  void Pinned(LeaseId lease, std::vector<int32_t> blocks) override {
    ranks::Message message;
    ranks::Blocks& pinned = *BeginOnBlocks(lease, message).mutable_pinned();
    pinned.mutable_blocks()->Assign(blocks.begin(), blocks.end());
    group_.Send(rank_, message);
  }

 private:
  // The engine knows that its own steps have left the blocks, but the other rank may be behind.
  ranks::TransferCommand& BeginOnBlocks(LeaseId lease, ranks::Message& message) const {
    ranks::TransferCommand& command = *message.mutable_command();
    command.set_lease(lease);
    command.set_after_steps(executor_.num_finished());
    return command;
  }

  RankGroup& group_;
  const int rank_;
  const Executor& executor_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Leader>> Leader::Create(const EngineOptions& options,
                                                       const LoadedModel& model, RankGroup& group,
                                                       Inbox& inbox) {
  std::unique_ptr<Leader> leader(new Leader(group, *model.executor, inbox));
  // No event comes before a peer has been told the address.
  absl::StatusOr<RankTransport> transport = StartRankTransport(
      options, model, group,
      [self = leader.get()](TransferEvent event) { self->transfer_->On(0, std::move(event)); });
  if (!transport.ok()) {
    group.End(transport.status());
    return transport.status();
  }
  leader->transport_ = *std::move(transport);

  std::vector<GroupTransfer::Rank> ranks = {{model.kv_heads[0], leader->transport_.agent.get()}};
  for (int rank = 1; rank < group.size(); ++rank) {
    leader->remote_agents_.push_back(std::make_unique<RemoteAgent>(group, rank, *model.executor));
    ranks.push_back({model.kv_heads[rank], leader->remote_agents_.back().get()});
  }
  leader->transfer_ = std::make_unique<GroupTransfer>(
      std::move(ranks), [&inbox](TransferEvent event) { inbox.Post(std::move(event)); });
  if (group.size() > 1) leader->listener_ = std::thread(&Leader::Listen, leader.get());
  return leader;
}

Leader::~Leader() {
  group_.End(absl::OkStatus());
  if (listener_.joinable()) listener_.join();
}

// The others hear first, so that all ranks launch at once.
void Leader::Launch(const StepPlan& plan) {
  for (const auto& [slot, adapter] : plan.slot_fills) {
    for (int rank = 1; rank < group_.size(); ++rank) {
      ranks::Message message;
      message.mutable_slot_fill()->set_slot(slot);
      message.mutable_slot_fill()->set_image(adapter->images[rank]);
      group_.Send(rank, message);
    }
    executor_.FillSlot(slot, adapter->images[0]);
  }
  const StepCommand step = executor_.Pack(plan);
  if (group_.size() > 1) {
    ranks::Message message;
    WriteStep(step, *message.mutable_step());
    group_.SendToAll(message);
  }
  executor_.Launch(step);
}

void Leader::LaunchSampling() {
  if (group_.size() > 1) {
    const std::span<const uint32_t> masks = executor_.due_masks();
    ranks::Message message;
    message.set_masks(masks.data(), masks.size_bytes());
    group_.SendToAll(message);
  }
  executor_.LaunchSampling();
}

void Leader::Listen() {
  pthread_setname_np(pthread_self(), "baton-leader");
  while (const std::optional<RankGroup::Received> received = group_.Receive()) {
    const auto& [rank, message] = *received;
    if (message.has_drain()) inbox_.Post(DrainRequested{});
    if (message.has_event()) transfer_->On(rank, ReadEvent(message.event()));
  }
}

}  // namespace baton
