// The processes of a tensor-parallel worker on one host. The one that the operator started is the
// host's first rank; it starts the others as copies of itself, and they cannot outlive it.
//
// When the group ends, for whatever reason, so does every one of these processes: with status 0 if
// rank 0 stopped in good order, and else with 1. For the main thread.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "services/cli/main_loop.h"
#include "worker/engine/engine.h"
#include "worker/engine/engine_options.h"

namespace baton {

// Applies BATON_SHARE_GPU, which may set NCCL's variables, so call it before any thread starts.
absl::StatusOr<EngineOptions> ApplyRankEnvironment(EngineOptions options);

// The GPUs that ranks can use; 0 if they are to use the CPU.
int CountGpus(const EngineOptions& options);

// Whether this process is one of the copies, which has only to call RunStartedRank.
bool IsStartedRank();
absl::Status RunStartedRank(EngineOptions options, MainLoop& loop);

class HostRanks {
 public:
  // Refuses a size that cannot work, meets the other hosts, and starts this host's other ranks.
  // `options` have their model's path, and `tokens` are the worker's.
  static absl::StatusOr<std::unique_ptr<HostRanks>> Start(const EngineOptions& options,
                                                          std::vector<std::string> tokens);
  virtual ~HostRanks() = default;

  // On host 0.
  virtual absl::StatusOr<std::unique_ptr<Engine>> CreateEngine() = 0;
  // On the others. Calls `on_ready` once every rank is, and returns only with a failure.
  virtual absl::Status Follow(MainLoop& loop, const std::function<absl::Status()>& on_ready) = 0;

  // Ends the group, and so this process.
  virtual void End(const absl::Status& status) = 0;
};

}  // namespace baton
