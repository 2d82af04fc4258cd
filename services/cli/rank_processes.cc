#include "services/cli/rank_processes.h"

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <set>
#include <utility>

#include "absl/log/log.h"
#include "absl/log/log_sink_registry.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/cpu/host.h"
#include "kernels/cuda_loader.h"
#include "services/cli/child_process.h"
#include "worker/engine/follower.h"
#include "worker/engine/group_options.h"
#include "worker/engine/startup.h"
#include "worker/engine/step_watch.h"
#include "worker/group/rank_group.h"
#include "worker/group/rendezvous.h"

namespace baton {
namespace {

constexpr char kShareGpuVariable[] = "BATON_SHARE_GPU";
// All that a started rank is told besides its parent's command line.
constexpr char kLocalRankVariable[] = "BATON_INTERNAL_LOCAL_RANK";
constexpr char kModelPathVariable[] = "BATON_INTERNAL_MODEL_PATH";
constexpr int kLinkDescriptor = kFirstPassedDescriptor;

// Routers learn of the end only when rank 0 has gone, so it does not wait long for the others.
constexpr absl::Duration kReapTimeout = absl::Seconds(2);

int LocalRank() {
  const char* text = std::getenv(kLocalRankVariable);
  int local_rank = 0;
  return text != nullptr && absl::SimpleAtoi(text, &local_rank) ? local_rank : 0;
}

int OwnRank(const EngineOptions& options) {
  return options.node_rank * options.ranks_per_host() + LocalRank();
}

EngineOptions OwnOptions(const EngineOptions& options) {
  return OptionsForRank(options, LocalRank(), cpu::CountUsableCores(cpu::AllowedCpus()));
}

std::shared_ptr<RankGroup> MakeGroup(const EngineOptions& options,
                                     std::function<void(const absl::Status&)> on_end) {
  return std::make_shared<RankGroup>(RankGroupOptions{.rank = OwnRank(options),
                                                      .size = options.tensor_parallel_size,
                                                      .timeout = FromSeconds(options.rank_timeout),
                                                      .on_end = std::move(on_end)});
}

// A collective may be waiting for a rank that has gone, so nothing is destroyed.
[[noreturn]] void Exit(const absl::Status& status) {
  absl::FlushLogSinks();
  std::_Exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
}

// After a silence, a parent that is awake kills this rank within a heartbeat. One that does not is
// the frozen one, and would hold its GPU for good.
void EndFrozenParent(pid_t parent, const absl::Status& cause, double rank_timeout) {
  absl::SleepFor(absl::Seconds(rank_timeout / 4));
  LOG(ERROR) << "The tensor-parallel group ends: " << cause.message();
  absl::FlushLogSinks();
  if (getppid() == parent) kill(parent, SIGKILL);
}

// Without the program, and without a token, which a started rank has no use for.
std::vector<std::string> OwnArguments() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> arguments;
  std::string argument;
  std::getline(file, argument, '\0');
  while (std::getline(file, argument, '\0')) {
    if (argument == "--worker-token") {
      std::getline(file, argument, '\0');
    } else if (!argument.starts_with("--worker-token=")) {
      arguments.push_back(argument);
    }
  }
  return arguments;
}

// A host that shuts down signals all its processes, so SIGTERM must not end the group at once.
absl::Status RunFollower(const EngineOptions& options, RankGroup& group, MainLoop& loop,
                         const std::function<absl::Status()>& on_ready) {
  const EngineOptions own = OwnOptions(options);
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenBackend(own));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Follower> follower,
                        Follower::Create(own, std::move(backend), group));
  loop.DeferStopSignals();
  absl::Status status = on_ready();
  while (status.ok() && loop.stop_request() != StopRequest::kNow) {
    if (loop.stop_request() == StopRequest::kDrain) follower->RequestDrain();
    loop.Sleep();
  }
  status.Update(absl::CancelledError("it was told to stop"));
  group.End(status);
  return status;
}

class Host final : public HostRanks {
 public:
  explicit Host(EngineOptions options)
      : options_(std::move(options)),
        group_(MakeGroup(options_, [this](const absl::Status& status) { OnEnd(status); })) {}

  absl::Status Assemble(std::vector<std::string> tokens) {
    RendezvousOptions rendezvous = {
        .master_addr = options_.master_addr,
        .master_port = options_.master_port,
        .tokens = std::move(tokens),
        .deadline = std::chrono::steady_clock::now() + kGroupStartTimeout};
    if (options_.nnodes > 1) {
      ABSL_ASSIGN_OR_RETURN(rendezvous.terms, GroupTerms(options_));
    }
    return options_.node_rank == 0 ? Gather(rendezvous) : Join(rendezvous);
  }

  absl::StatusOr<std::unique_ptr<Engine>> CreateEngine() override {
    const EngineOptions own = OwnOptions(options_);
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenBackend(own));
    return Engine::Create(own, std::move(backend), group_);
  }

  absl::Status Follow(MainLoop& loop, const std::function<absl::Status()>& on_ready) override {
    return RunFollower(options_, *group_, loop, on_ready);
  }

  void End(const absl::Status& status) override { group_->End(status); }

 private:
  absl::Status Gather(const RendezvousOptions& rendezvous) {
    if (options_.nnodes > 1) {
      ABSL_ASSIGN_OR_RETURN(const Socket listener, ListenForRanks(rendezvous));
      std::set<int> remote;
      for (int rank = options_.ranks_per_host(); rank < group_->size(); ++rank) remote.insert(rank);
      ABSL_RETURN_IF_ERROR(
          AdmitRanks(listener, rendezvous, std::move(remote),
                     [this](int rank, Socket link) { group_->Attach(rank, std::move(link)); }));
    }
    for (int rank = 1; rank < options_.ranks_per_host(); ++rank) {
      ABSL_ASSIGN_OR_RETURN(auto ends, Socket::Pair());
      ABSL_RETURN_IF_ERROR(StartRank(rank, ends.second));
      group_->Attach(rank, std::move(ends.first));
    }
    return absl::OkStatus();
  }

  // It joins for all the host's ranks, so that rank 0 watches each from the moment it starts.
  absl::Status Join(const RendezvousOptions& rendezvous) {
    std::vector<Socket> links;
    for (int local_rank = 0; local_rank < options_.ranks_per_host(); ++local_rank) {
      ABSL_ASSIGN_OR_RETURN(links.emplace_back(),
                            JoinAsRank(rendezvous, group_->rank() + local_rank));
    }
    group_->Attach(0, std::move(links.front()));
    for (int local_rank = 1; local_rank < options_.ranks_per_host(); ++local_rank) {
      ABSL_RETURN_IF_ERROR(StartRank(local_rank, links[local_rank]));
    }
    return absl::OkStatus();
  }

  // The ranks share one standard output, so a supervisor that reads it sees the worker end only
  // when every one of them has given up its GPU.
  absl::Status StartRank(int local_rank, const Socket& link) {
    const std::lock_guard lock(mutex_);
    const std::string model = std::filesystem::absolute(options_.model_folder);
    ABSL_ASSIGN_OR_RETURN(
        std::unique_ptr<ChildProcess> child,
        ChildProcess::Start({.arguments = OwnArguments(),
                             .variables = {absl::StrCat(kLocalRankVariable, "=", local_rank),
                                           absl::StrCat(kModelPathVariable, "=", model)},
                             .descriptors = {link.descriptor()},
                             .shares_output = true}));
    children_.push_back(std::move(child));
    return absl::OkStatus();
  }

  // On any thread.
  [[noreturn]] void OnEnd(const absl::Status& status) {
    LOG_IF(ERROR, !status.ok()) << "The tensor-parallel group ends: " << status.message();
    const std::lock_guard lock(mutex_);
    for (const auto& child : children_) child->Signal(SIGKILL);
    const absl::Time deadline = absl::Now() + kReapTimeout;
    for (const auto& child : children_) child->AwaitEnd(deadline);
    Exit(status);
  }

  const EngineOptions options_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<ChildProcess>> children_;
  const std::shared_ptr<RankGroup> group_;
};

}  // namespace

absl::StatusOr<EngineOptions> ApplyRankEnvironment(EngineOptions options) {
  const char* value = std::getenv(kShareGpuVariable);
  if (value != nullptr && *value != '\0' && !absl::SimpleAtob(value, &options.share_gpu)) {
    return absl::InvalidArgumentError(
        absl::StrCat(kShareGpuVariable, " in the environment: expected 1 or 0, got '", value, "'"));
  }
  if (!options.share_gpu) return options;
  // NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
  setenv("NCCL_HOSTID", absl::StrCat("baton-rank-", OwnRank(options)).c_str(), /*replace=*/1);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
  setenv("NCCL_IB_DISABLE", "1", /*replace=*/0);
  return options;
}

int CountGpus(const EngineOptions& options) {
  return options.device == DeviceKind::kCpu ? 0 : CountCudaDevices();
}

bool IsStartedRank() { return LocalRank() > 0 && std::getenv(kModelPathVariable) != nullptr; }

// Its parent reports the group's end for the whole host, unless it is frozen.
absl::Status RunStartedRank(EngineOptions options, MainLoop& loop) {
  options.model_folder = std::getenv(kModelPathVariable);
  const std::shared_ptr<RankGroup> group = MakeGroup(
      options, [parent = getppid(), timeout = options.rank_timeout](const absl::Status& status) {
        if (absl::IsDeadlineExceeded(status)) EndFrozenParent(parent, status, timeout);
        Exit(status);
      });
  group->Attach(0, Socket(kLinkDescriptor));
  const absl::Status status = RunFollower(options, *group, loop, absl::OkStatus);
  group->End(status);
  return status;
}

absl::StatusOr<std::unique_ptr<HostRanks>> HostRanks::Start(const EngineOptions& options,
                                                            std::vector<std::string> tokens) {
  ABSL_RETURN_IF_ERROR(CheckGroupSize(options));
  auto host = std::make_unique<Host>(options);
  ABSL_RETURN_IF_ERROR(host->Assemble(std::move(tokens)));
  return host;
}

}  // namespace baton
