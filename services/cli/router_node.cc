#include "services/cli/router_node.h"

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "services/grpc/inference_service.h"
#include "services/http/openai_routes.h"

namespace baton {

absl::StatusOr<std::unique_ptr<RouterNode>> RouterNode::Start(const ListenOptions& listen,
                                                              const RouterOptions& options,
                                                              const MainLoop& loop,
                                                              WorkerScraper* scraper) {
  std::unique_ptr<RouterNode> self(new RouterNode(listen, options, loop));
  const auto answer_metrics = [&metrics = self->metrics_,
                               scraper](const HttpRequest& request) -> HttpReply {
    if (scraper != nullptr) return scraper->Answer(request, metrics.Text());
    return MetricsResponse(metrics.Text());
  };
  std::vector<HttpRoute> routes = OpenAiRoutes(*self->router_);
  routes.push_back({"GET", "/metrics", answer_metrics});
  ABSL_ASSIGN_OR_RETURN(self->endpoints_, Endpoints::Start(listen, std::move(routes),
                                                           MakeInferenceService(*self->router_)));
  return self;
}

RouterNode::RouterNode(const ListenOptions& listen, RouterOptions options, const MainLoop& loop)
    : metrics_(listen.metrics_prefix) {
  options.observer = &metrics_;
  options.on_workers_changed = [this, &loop](int num_workers) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    num_workers_ = num_workers;
    endpoints_->SetReady(num_workers > 0);
    loop.Wake();
  };
  options.on_worker_refused = [this, &loop](std::string_view, const absl::Status& cause) {
    const std::lock_guard lock(mutex_);
    refusal_ = cause;
    loop.Wake();
  };
  router_ = std::make_unique<Router>(std::move(options));
}

RouterNode::~RouterNode() { Stop(); }

void RouterNode::Link(int index, const std::string& address) {
  links_.try_emplace(index, *router_, address);
}

void RouterNode::Unlink(int index) { links_.erase(index); }

void RouterNode::Stop() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(stopped_, true) || endpoints_ == nullptr) return;
    endpoints_->SetReady(false);
  }
  // While the ports are still open, so that each client is told why its answer ends.
  links_.clear();
  endpoints_->Shutdown();
}

int RouterNode::num_workers() const {
  const std::lock_guard lock(mutex_);
  return num_workers_;
}

absl::Status RouterNode::refusal() const {
  const std::lock_guard lock(mutex_);
  return refusal_;
}

}  // namespace baton
