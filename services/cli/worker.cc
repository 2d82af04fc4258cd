// `baton worker`: one engine, for any number of routers.
#include <atomic>
#include <memory>
#include <string>

#include "absl/status/status_macros.h"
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

std::string MetricsText(const std::string& prefix, const Engine* engine) {
  if (engine == nullptr) return "";
  const v1::Hello& hello = engine->hello();
  return WorkerMetricsText(prefix, hello.model().name(), hello.block_size(), engine->stats());
}

}  // namespace

absl::Status Run(const WorkerCommand& command) {
  MainLoop loop;
  std::unique_ptr<Engine> engine;
  // The servers' view of `engine`. They start first, so that a taken port is noticed at once and
  // /health answers during a long load.
  std::atomic<Engine*> loaded = nullptr;
  const HttpRoute metrics = {
      "GET", "/metrics", [&](const HttpRequest&) {
        return MetricsResponse(MetricsText(command.listen.metrics_prefix, loaded));
      }};
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Endpoints> endpoints,
                        Endpoints::Start(command.listen, {metrics},
                                         MakeWorkerService([&] { return loaded.load(); })));

  ABSL_ASSIGN_OR_RETURN(const EngineOptions options, ResolveEngineOptions(command.model));
  ABSL_ASSIGN_OR_RETURN(engine, Engine::Create(options));
  loaded = engine.get();
  endpoints->SetReady(true);

  loop.DeferStopSignals();
  ABSL_RETURN_IF_ERROR(Print(
      FormatAnnouncement("Baton worker for " + options.served_model_name, endpoints->addresses())));
  while (!loop.stop_requested()) loop.Sleep();
  // A router's stream never ends by itself, so there is nothing to wait for.
  return absl::OkStatus();
}

}  // namespace baton
