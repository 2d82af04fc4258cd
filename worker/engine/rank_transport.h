// The last phase of a rank's start-up: the ranks agree on the worker's id, and each starts the
// agent that moves its share of KV blocks. Every rank calls it, after LoadModel.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "worker/engine/engine_options.h"
#include "worker/engine/startup.h"
#include "worker/transfer/transfer_agent.h"

namespace baton {

struct RankTransport {
  std::string worker_id;
  // Null on every rank if hand-off is off, or cannot start on one of them.
  std::unique_ptr<TransferAgent> agent;
  // For Hello.transfer_address.
  std::string group_address;
};

// `model` must outlive the agent. Fails only if the group has ended.
absl::StatusOr<RankTransport> StartRankTransport(const EngineOptions& options,
                                                 const LoadedModel& model, RankGroup& group,
                                                 std::function<void(TransferEvent)> on_event);

}  // namespace baton
