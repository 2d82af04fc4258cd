// A router with its metrics, ports and links to workers: what `router` and `serve` have in common.
// For the main thread only.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "router/router.h"
#include "services/cli/commands.h"
#include "services/cli/endpoints.h"
#include "services/cli/main_loop.h"
#include "services/cli/worker_scraper.h"
#include "services/grpc/worker_link.h"
#include "services/metrics/router_metrics.h"

namespace baton {

class RouterNode {
 public:
  // Wakes `loop` whenever num_workers or refusal changes. With a `scraper`, /metrics goes through
  // it. Both must outlive the node.
  static absl::StatusOr<std::unique_ptr<RouterNode>> Start(const ListenOptions& listen,
                                                           const RouterOptions& options,
                                                           const MainLoop& loop,
                                                           WorkerScraper* scraper);

  // Stops, if that has not been done.
  ~RouterNode();

  // Keeps the worker at `address` attached under the number `index`, until Unlink.
  void Link(int index, const std::string& address);
  void Unlink(int index);

  // Goes unready, ends open requests with UNAVAILABLE, and closes the ports.
  void Stop();

  const Addresses& addresses() const { return endpoints_->addresses(); }
  // The workers that serve.
  int num_workers() const;
  // Why the router has turned a worker away, if it has.
  absl::Status refusal() const;

 private:
  RouterNode(const ListenOptions& listen, RouterOptions options, const MainLoop& loop);

  mutable std::mutex mutex_;
  int num_workers_ = 0;
  absl::Status refusal_;
  bool stopped_ = false;

  RouterMetrics metrics_;
  std::unique_ptr<Router> router_;
  std::unique_ptr<Endpoints> endpoints_;
  std::map<int, WorkerLink> links_;
};

}  // namespace baton
