// `baton serve`: a router in this process, and supervised workers in child processes.
#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "kernels/cpu/host.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/cli/main_loop.h"
#include "services/cli/model_setup.h"
#include "services/cli/rank_processes.h"
#include "services/cli/router_node.h"
#include "services/cli/supervisor.h"
#include "services/cli/worker_scraper.h"
#include "worker/engine/group_options.h"

namespace baton {
namespace {

// Which part of the host each worker gets.
struct Placement {
  std::vector<std::vector<std::string>> flags;  // Per worker.
  bool shares_gpus = false;
};

// A worker divides its part among its ranks.
absl::StatusOr<Placement> PlaceWorkers(const EngineOptions& engine, int num_workers) {
  Placement placement{.flags = std::vector<std::vector<std::string>>(num_workers)};
  // A lone worker finds its own device, which spares this process from loading CUDA.
  if (num_workers == 1 && engine.tensor_parallel_size == 1) return placement;

  const int num_visible = CountGpus(engine);
  ABSL_RETURN_IF_ERROR(CheckGroupShape(engine, num_visible));
  const int num_gpus = num_visible - engine.device_index;
  if (num_gpus <= 0) {
    if (engine.threads > 0) return placement;
    const int threads = std::max(1, cpu::CountUsableCores(cpu::AllowedCpus()) / num_workers);
    for (auto& flags : placement.flags) flags.push_back(absl::StrCat("--threads=", threads));
    return placement;
  }

  const int gpus_each = engine.gpus_per_host();
  const int num_places = num_gpus / gpus_each;
  const int workers_per_gpu = CeilDiv(num_workers, num_places);
  placement.shares_gpus = workers_per_gpu > 1;
  if (workers_per_gpu * engine.gpu_memory_utilization > 1 && !engine.kv_cache_tokens) {
    const int percent = 90 / workers_per_gpu;
    const std::string needed = gpus_each == 1 ? "as many" : absl::StrCat(num_workers * gpus_each);
    return absl::InvalidArgumentError(
        absl::StrCat("--workers ", num_workers, " needs ", needed, " GPUs, and found ", num_gpus,
                     ". To let workers share, pass --gpu-memory-utilization ", percent / 100.0,
                     " or set --kv-cache-tokens."));
  }
  for (int index = 0; index < num_workers; ++index) {
    const int first_gpu = engine.device_index + index % num_places * gpus_each;
    placement.flags[index] = {"--device=cuda", absl::StrCat("--device-index=", first_gpu)};
  }
  return placement;
}

// Of two equal flags, the later wins.
std::vector<std::string> WorkerCommandLine(const ServeCommand& command, const EngineOptions& engine,
                                           const std::vector<std::string>& placement_flags) {
  std::vector<std::string> line = {"worker", std::filesystem::absolute(engine.model_folder),
                                   "--host=127.0.0.1", "--port=0", "--grpc-port=0"};
  line.push_back("--served-model-name=" + engine.served_model_name);
  line.insert(line.end(), {"--metrics-prefix", command.listen.metrics_prefix});
  line.insert(line.end(), command.worker_flags.begin(), command.worker_flags.end());
  line.insert(line.end(), placement_flags.begin(), placement_flags.end());
  // As text, so that a restarted worker gets the same one whatever became of the file.
  if (!engine.chat_template.empty()) line.push_back("--chat-template=" + engine.chat_template);
  return line;
}

absl::Status Announce(const std::string& model, const Addresses& addresses) {
  ABSL_RETURN_IF_ERROR(Print(FormatAnnouncement("Baton is serving " + model, addresses)));
  PrintFirstSteps(addresses);
  return absl::OkStatus();
}

}  // namespace

absl::Status Run(const ServeCommand& command) {
  ABSL_ASSIGN_OR_RETURN(const EngineOptions requested, ApplyRankEnvironment(command.model.engine));
  MainLoop loop;
  WorkerScraper scraper;
  // The ports come first, so that a taken one is noticed before a download.
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<RouterNode> node,
                        RouterNode::Start(command.listen, command.router, loop, &scraper));
  ABSL_ASSIGN_OR_RETURN(const Placement placement, PlaceWorkers(requested, command.workers));
  ABSL_ASSIGN_OR_RETURN(const EngineOptions engine, ResolveEngineOptions(command.model));

  SupervisorOptions options{.hidden_variables = command.worker_variables,
                            .variables = command.worker_environment,
                            .start_in_turn = placement.shares_gpus};
  for (const std::vector<std::string>& flags : placement.flags) {
    options.command_lines.push_back(WorkerCommandLine(command, engine, flags));
  }
  for (size_t index = 0; index < command.roles.size(); ++index) {
    options.command_lines[index].push_back("--role=" + command.roles[index]);
  }
  options.on_up = [&](int index, const Addresses& addresses) {
    scraper.Add(index, addresses.http);
    node->Link(index, addresses.grpc);
  };
  options.on_down = [&](int index) {
    scraper.Remove(index);
    node->Unlink(index);
  };

  loop.DeferStopSignals();
  Supervisor supervisor(std::move(options));
  // Before the workers go, or the router would take that for a failure.
  const absl::Cleanup stop_router = [&node] { node->Stop(); };
  bool announced = false;
  return node->Run(absl::Seconds(command.drain_timeout), [&](absl::Time deadline) -> absl::Status {
    ABSL_RETURN_IF_ERROR(supervisor.Step(loop, deadline));
    for (const std::string& address : node->TakeSilentWorkers()) supervisor.Kill(address);
    if (announced) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(node->refusal());
    announced = node->num_workers() == command.workers;
    return announced ? Announce(engine.served_model_name, node->addresses()) : absl::OkStatus();
  });
}

}  // namespace baton
