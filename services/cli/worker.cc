// `baton worker`: one engine, for any number of routers.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <string>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/cli/endpoints.h"
#include "services/cli/main_loop.h"
#include "services/cli/model_setup.h"
#include "services/grpc/worker_service.h"
#include "services/metrics/worker_metrics.h"
#include "worker/engine/engine.h"

namespace baton {
namespace {

// An idle worker stays for this long, to serve what routers sent before they heard of the drain.
constexpr absl::Duration kNoticePeriod = absl::Milliseconds(100);
constexpr absl::Duration kIdlePollPeriod = absl::Milliseconds(10);

std::string MetricsText(const std::string& prefix, const Engine* engine) {
  if (engine == nullptr) return "";
  const v1::Hello& hello = engine->hello();
  return WorkerMetricsText(prefix, hello.model().name(), hello.block_size(), engine->stats());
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

}  // namespace

absl::Status Run(const WorkerCommand& command) {
  MainLoop loop;
  std::atomic<DrainState> state = DrainState::kServing;
  std::unique_ptr<Engine> engine;
  // The servers' view of `engine`. They start first, so that a taken port is noticed at once and
  // /health answers during a long load.
  std::atomic<Engine*> loaded = nullptr;
  const HttpRoute metrics = {
      "GET", "/metrics", [&](const HttpRequest&) {
        return MetricsResponse(MetricsText(command.listen.metrics_prefix, loaded));
      }};
  WorkerService service(
      {.stuck_after = std::chrono::duration<double>(command.model.engine.step_timeout)});
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Endpoints> endpoints,
                        Endpoints::Start(command.listen, {metrics}, {service.grpc_service()}));

  ABSL_ASSIGN_OR_RETURN(EngineOptions options, ResolveEngineOptions(command.model));
  options.host = command.listen.host;
  ABSL_ASSIGN_OR_RETURN(engine, Engine::Create(options));
  engine->WatchDrain([&](DrainState reached) {
    state = reached;
    loop.Wake();
  });
  loop.DeferStopSignals();
  loaded = engine.get();
  service.Open(*engine);
  endpoints->SetReady(true);
  ABSL_RETURN_IF_ERROR(Print(
      FormatAnnouncement("Baton worker for " + options.served_model_name, endpoints->addresses())));

  while (loop.stop_request() == StopRequest::kNone && state == DrainState::kServing) loop.Sleep();
  endpoints->SetReady(false);
  Drain(*engine, service, loop, state, absl::Seconds(command.drain_timeout));
  service.Close();
  endpoints->Shutdown();
  // The engine's destructor would wait for the step under way, which may be long or stuck.
  if (state != DrainState::kDrained) std::_Exit(EXIT_SUCCESS);
  return absl::OkStatus();
}

}  // namespace baton
