// A router with its metrics, ports and links to workers: what `router` and `serve` have in common.
// For the main thread only.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "router/router.h"
#include "services/cli/commands.h"
#include "services/cli/endpoints.h"
#include "services/cli/main_loop.h"
#include "services/cli/worker_scraper.h"
#include "services/grpc/address.h"
#include "services/grpc/channel.h"
#include "services/grpc/membership.h"
#include "services/grpc/patient_threads.h"
#include "services/grpc/worker_link.h"
#include "services/metrics/router_metrics.h"

namespace baton {

class RouterNode {
 public:
  // Wakes `loop` whenever there is news of the workers. With a `scraper`, /metrics goes through
  // it. Both must outlive the node.
  static absl::StatusOr<std::unique_ptr<RouterNode>> Start(const ListenOptions& listen,
                                                           const RouterOptions& options,
                                                           const MainLoop& loop,
                                                           WorkerScraper* scraper);

  // Stops, if that has not been done.
  ~RouterNode();

  // Keeps the workers that `targets` stand for attached.
  void Follow(std::span<const WorkerTarget> targets);
  // Keeps the worker at `address` attached under the number `index`, until Unlink.
  void Link(int index, const std::string& address);
  void Unlink(int index);

  // Calls `step` until it fails or a signal comes, and then stops. After SIGTERM it first goes
  // unready and gives open requests `drain_timeout` to end. `step` should sleep on the loop, until
  // its deadline at the latest.
  absl::Status Run(absl::Duration drain_timeout,
                   absl::FunctionRef<absl::Status(absl::Time deadline)> step);
  // Goes unready, ends open requests with UNAVAILABLE, and closes the ports.
  void Stop();

  const Addresses& addresses() const { return endpoints_->addresses(); }
  // The workers that serve.
  int num_workers() const;
  // Why the router has turned a worker away, if it has.
  absl::Status refusal() const;
  // The addresses of the workers that were dropped for their silence since the last call.
  std::set<std::string> TakeSilentWorkers();

 private:
  RouterNode(const ListenOptions& listen, RouterOptions options, const MainLoop& loop);

  void BeginShutdown();
  bool is_idle() const;

  const std::shared_ptr<void> grpc_threads_ = StartPatientGrpcThreads();
  const MainLoop& loop_;
  bool stopped_ = false;

  mutable std::mutex mutex_;
  int num_workers_ = 0;
  absl::Status refusal_;
  std::set<std::string> silent_workers_;
  bool shutting_down_ = false;
  // Since shutdown began, the last request has ended.
  bool idle_ = false;

  Dialer dialer_;
  RouterMetrics metrics_;
  std::unique_ptr<Router> router_;
  std::unique_ptr<Endpoints> endpoints_;
  std::optional<Membership> membership_;
  std::map<int, WorkerLink> links_;
};

}  // namespace baton
