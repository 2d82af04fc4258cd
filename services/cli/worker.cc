// `baton worker`: one engine, for any number of routers; or one host's ranks of such an engine.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/cli/endpoints.h"
#include "services/cli/main_loop.h"
#include "services/cli/model_setup.h"
#include "services/cli/rank_processes.h"
#include "services/grpc/worker_service.h"
#include "services/metrics/worker_metrics.h"
#include "worker/engine/engine.h"
#include "worker/engine/group_options.h"

namespace baton {
namespace {

// An idle worker stays for this long, to serve what routers sent before they heard of the drain.
constexpr absl::Duration kNoticePeriod = absl::Milliseconds(100);
constexpr absl::Duration kIdlePollPeriod = absl::Milliseconds(10);

std::string MetricsText(const std::string& prefix, const Engine* engine) {
  if (engine == nullptr) return "";
  return WorkerMetricsText(prefix, engine->hello(), engine->stats());
}

// Returns when the engine has drained, at the deadline, or when told to stop at once.
void Drain(Engine& engine, const WorkerService& service, const MainLoop& loop,
           const std::atomic<DrainState>& state, absl::Duration timeout) {
  LOG(INFO) << "Draining";
  engine.Drain();
  const absl::Time start = absl::Now();
  const absl::Time deadline = start + timeout;
  while (loop.stop_request() != StopRequest::kNow) {
    const bool was_idle = state == DrainState::kDrained;
    const EngineStats stats = engine.stats();
    const int num_sequences = stats.num_running + stats.num_waiting;
    const absl::Time now = absl::Now();
    const bool routers_know = now >= start + kNoticePeriod || service.num_routers() == 0;
    if (was_idle && routers_know && num_sequences == 0) return;
    if (now >= deadline) {
      LOG_IF(WARNING, num_sequences > 0)
          << "--drain-timeout has passed; leaving " << num_sequences << " sequences to failover";
      return;
    }
    // The engine tells only of its first idle moment.
    loop.Sleep({}, was_idle ? std::min(deadline, now + kIdlePollPeriod) : deadline);
  }
}

class WorkerProcess {
 public:
  WorkerProcess(const WorkerCommand& command, MainLoop& loop)
      : command_(command),
        loop_(loop),
        service_(
            {.stuck_after = std::chrono::duration<double>(command.model.engine.step_timeout)}) {}

  absl::Status Run() {
    absl::Status status = Start();
    if (status.ok()) status = options_.node_rank == 0 ? Serve() : Follow();
    if (ranks_ != nullptr) ranks_->End(status);
    // The engine's destructor would wait for the step under way, which may be long or stuck.
    if (status.ok() && state_ != DrainState::kDrained) std::_Exit(EXIT_SUCCESS);
    return status;
  }

 private:
  // The servers start first, so that a taken port is noticed at once and /health answers during a
  // long load.
  absl::Status Start() {
    const HttpRoute metrics = {
        "GET", "/metrics", [this](const HttpRequest&) {
          return MetricsResponse(MetricsText(command_.listen.metrics_prefix, loaded_));
        }};
    ABSL_ASSIGN_OR_RETURN(endpoints_,
                          Endpoints::Start(command_.listen, {metrics}, {service_.grpc_service()}));

    const EngineOptions& requested = command_.model.engine;
    const bool is_group = requested.tensor_parallel_size > 1;
    ABSL_RETURN_IF_ERROR(CheckGroupShape(requested, is_group ? CountGpus(requested) : 0));
    ABSL_ASSIGN_OR_RETURN(options_, ResolveEngineOptions(command_.model));
    options_.host = command_.listen.host;
    if (!is_group) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(ranks_, HostRanks::Start(options_, endpoints_->gate().keys()));
    return absl::OkStatus();
  }

  absl::Status Serve() {
    ABSL_ASSIGN_OR_RETURN(engine_,
                          ranks_ != nullptr ? ranks_->CreateEngine() : Engine::Create(options_));
    engine_->WatchDrain([this](DrainState reached) {
      state_ = reached;
      loop_.Wake();
    });
    loop_.DeferStopSignals();
    loaded_ = engine_.get();
    service_.Open(*engine_);
    ABSL_RETURN_IF_ERROR(Announce());

    while (loop_.stop_request() == StopRequest::kNone && state_ == DrainState::kServing) {
      loop_.Sleep();
    }
    endpoints_->SetReady(false);
    Drain(*engine_, service_, loop_, state_, absl::Seconds(command_.drain_timeout));
    service_.Close();
    endpoints_->Shutdown();
    return absl::OkStatus();
  }

  // A further host answers probes, and refuses routers.
  absl::Status Follow() {
    return ranks_->Follow(loop_, [this] { return Announce(); });
  }

  absl::Status Announce() {
    endpoints_->SetReady(true);
    return Print(FormatAnnouncement("Baton worker for " + options_.served_model_name,
                                    endpoints_->addresses()));
  }

  const WorkerCommand& command_;
  MainLoop& loop_;
  EngineOptions options_;
  std::atomic<DrainState> state_ = DrainState::kServing;
  std::unique_ptr<HostRanks> ranks_;  // Null unless the worker has several.
  std::unique_ptr<Engine> engine_;
  std::atomic<Engine*> loaded_ = nullptr;  // The servers' view of the engine.
  WorkerService service_;
  std::unique_ptr<Endpoints> endpoints_;
};

}  // namespace

absl::Status Run(const WorkerCommand& command) {
  WorkerCommand own = command;
  ABSL_ASSIGN_OR_RETURN(own.model.engine, ApplyRankEnvironment(command.model.engine));
  MainLoop loop;
  if (IsStartedRank()) return RunStartedRank(own.model.engine, loop);
  return WorkerProcess(own, loop).Run();
}

}  // namespace baton
