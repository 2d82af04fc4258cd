// Rank 0's side of its group, for the engine: it launches each step on every rank, and has their
// agents move KV blocks. In a group of one it sends nothing and has no thread.
//
// For the engine's thread. A thread of its own turns what the other ranks say into mail.
#pragma once

#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/engine_options.h"
#include "worker/engine/handoff_table.h"
#include "worker/engine/inbox.h"
#include "worker/engine/rank_transport.h"
#include "worker/engine/startup.h"
#include "worker/transfer/group_transfer.h"

namespace baton {

class Leader final : public TransferPort {
 public:
  // Returns once every rank is ready. The group, the inbox and what `model` owns must outlive it.
  static absl::StatusOr<std::unique_ptr<Leader>> Create(const EngineOptions& options,
                                                        const LoadedModel& model, RankGroup& group,
                                                        Inbox& inbox);
  // Ends the group, so no step may be in flight.
  ~Leader() override;

  const std::string& worker_id() const { return transport_.worker_id; }
  // Empty if hand-off is off.
  const std::string& transfer_address() const { return transport_.group_address; }

  // As the executor's. Neither waits for a rank.
  void Launch(const StepPlan& plan);
  void LaunchSampling();

  LeaseId NewLease() override { return NewLeaseId(); }
  void Fetch(FetchOrder order) override { transfer_->Fetch(std::move(order)); }
  void Cancel(LeaseId lease) override { transfer_->Cancel(lease); }
  void Pinned(LeaseId lease, std::vector<int32_t> blocks) override {
    transfer_->Pinned(lease, std::move(blocks));
  }
  std::string transport() const override { return transport_.agent->transport(); }

 private:
  Leader(RankGroup& group, Executor& executor, Inbox& inbox)
      : group_(group), executor_(executor), inbox_(inbox) {}

  void Listen();

  RankGroup& group_;
  Executor& executor_;
  Inbox& inbox_;
  std::vector<std::unique_ptr<TransferCommands>> remote_agents_;
  std::unique_ptr<GroupTransfer> transfer_;
  RankTransport transport_;  // After those, since its agent's thread calls them.
  std::thread listener_;
};

}  // namespace baton
