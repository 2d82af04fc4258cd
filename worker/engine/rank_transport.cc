#include "worker/engine/rank_transport.h"

#include <random>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "worker/engine/step_watch.h"
#include "worker/group/rank_group.h"
#include "worker/transfer/handoff_wire.h"

namespace baton {

absl::StatusOr<RankTransport> StartRankTransport(const EngineOptions& options,
                                                 const LoadedModel& model, RankGroup& group,
                                                 std::function<void(TransferEvent)> on_event) {
  std::random_device random;
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> ids,
                        group.Exchange(absl::StrFormat("%08x%08x", random(), random())));
  // Whoever can reach rank 0 must be able to reach the others.
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, group.Exchange(options.host));

  absl::StatusOr<std::unique_ptr<TransferAgent>> agent = nullptr;
  if (model.staging != nullptr) {
    agent = TransferAgent::Create({.worker_id = ids.front(),
                                   .identity = model.identity,
                                   .host = hosts.front(),
                                   .timeout = FromSeconds(options.handoff_timeout),
                                   .pool = model.executor->kv_pool(),
                                   .heads = model.kv_heads[group.rank()],
                                   .staging = model.staging.get(),
                                   .staging_bytes = model.staging_bytes,
                                   .copier = model.backend->CreateBlockCopier(),
                                   .on_event = std::move(on_event)});
  }
  LOG_IF(WARNING, !agent.ok())
      << "Serving without KV hand-off, so requests that move are recomputed: "
      << agent.status().message();

  const bool started = agent.ok() && *agent != nullptr;
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                        group.Exchange(started ? (*agent)->address() : ""));
  std::vector<RankAddress> ranks;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (addresses[rank].empty()) return RankTransport{ids.front()};
    ranks.push_back({model.kv_heads[rank], addresses[rank]});
  }
  return RankTransport{ids.front(), *std::move(agent), EncodeRankAddresses(ranks)};
}

}  // namespace baton
