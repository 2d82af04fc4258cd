#include "services/cli/router_node.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "services/grpc/admin_service.h"
#include "services/grpc/inference_service.h"
#include "services/http/adapter_routes.h"
#include "services/http/kobold_routes.h"
#include "services/http/openai_routes.h"
#include "services/http/status_route.h"
#include "services/log/request_log.h"
#include "services/page/page_routes.h"

namespace baton {
namespace {

// For clients that have yet to read the end of a finished answer. No signal shortens it.
constexpr absl::Duration kLongestFlush = absl::Seconds(5);

}  // namespace

absl::StatusOr<std::unique_ptr<RouterNode>> RouterNode::Start(const ListenOptions& listen,
                                                              const RouterOptions& options,
                                                              const MainLoop& loop,
                                                              WorkerScraper* scraper) {
  std::unique_ptr<RouterNode> self(new RouterNode(listen, options, loop));
  ABSL_ASSIGN_OR_RETURN(self->dialer_, Dialer::Create(listen.worker_links));
  const auto answer_metrics = [&metrics = self->metrics_,
                               scraper](const HttpRequest& request) -> HttpReply {
    if (scraper != nullptr) return scraper->Answer(request, metrics.Text());
    return MetricsResponse(metrics.Text());
  };
  std::vector<HttpRoute> routes = OpenAiRoutes(*self->router_);
  std::ranges::move(KoboldRoutes(*self->router_), std::back_inserter(routes));
  std::ranges::move(AdapterRoutes(*self->router_), std::back_inserter(routes));
  std::ranges::move(PageRoutes(), std::back_inserter(routes));
  routes.push_back(StatusRoute(*self->router_));
  routes.push_back({"GET", "/metrics", answer_metrics});
  const auto count_refusal = [&router = *self->router_](std::string_view target,
                                                        const Caller& caller,
                                                        absl::StatusCode code) {
    if (IsGenerationPath(target) || IsKoboldGenerationPath(target) || IsGenerationMethod(target)) {
      router.CountRejection(code, ChooseRequestId(caller.request_id));
    }
  };
  ABSL_ASSIGN_OR_RETURN(self->endpoints_, Endpoints::Start(listen, std::move(routes),
                                                           {MakeInferenceService(*self->router_),
                                                            MakeAdminService(*self->router_)},
                                                           count_refusal));
  return self;
}

RouterNode::RouterNode(const ListenOptions& listen, RouterOptions options, const MainLoop& loop)
    : loop_(loop), metrics_(listen.metrics_prefix) {
  options.observer = &metrics_;
  options.on_request_end = LogRequest;
  options.on_workers_changed = [this, &loop](int num_workers) {
    const std::lock_guard lock(mutex_);
    if (shutting_down_) return;
    num_workers_ = num_workers;
    endpoints_->SetReady(num_workers > 0);
    loop.Wake();
  };
  options.on_worker_refused = [this, &loop](std::string_view, const absl::Status& cause) {
    const std::lock_guard lock(mutex_);
    refusal_ = cause;
    loop.Wake();
  };
  options.on_worker_silent = [this, &loop](std::string_view address) {
    const std::lock_guard lock(mutex_);
    silent_workers_.emplace(address);
    loop.Wake();
  };
  router_ = std::make_unique<Router>(std::move(options));
}

RouterNode::~RouterNode() { Stop(); }

void RouterNode::Follow(std::span<const WorkerTarget> targets) {
  membership_.emplace(*router_, targets, MembershipOptions{.dialer = dialer_});
}

void RouterNode::Link(int index, const std::string& address) {
  links_.try_emplace(index, *router_, address, WorkerLinkOptions{.dialer = dialer_});
}

void RouterNode::Unlink(int index) { links_.erase(index); }

absl::Status RouterNode::Run(absl::Duration drain_timeout,
                             absl::FunctionRef<absl::Status(absl::Time deadline)> step) {
  while (loop_.stop_request() == StopRequest::kNone) {
    ABSL_RETURN_IF_ERROR(step(absl::InfiniteFuture()));
  }
  LOG(INFO) << "Stopping";
  BeginShutdown();
  const absl::Time deadline = absl::Now() + drain_timeout;
  while (loop_.stop_request() == StopRequest::kDrain) {
    if (is_idle()) {
      endpoints_->Shutdown(std::clamp(deadline - absl::Now(), kShutdownGrace, kLongestFlush));
      break;
    }
    if (absl::Now() >= deadline) {
      LOG(WARNING) << "--drain-timeout has passed; ending the requests that are still open";
      break;
    }
    ABSL_RETURN_IF_ERROR(step(deadline));
  }
  Stop();
  return absl::OkStatus();
}

void RouterNode::Stop() {
  if (std::exchange(stopped_, true) || endpoints_ == nullptr) return;
  BeginShutdown();
  // While the ports are still open, so that each client is told why its answer ends.
  router_->AbortRequests();
  membership_.reset();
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

std::set<std::string> RouterNode::TakeSilentWorkers() {
  const std::lock_guard lock(mutex_);
  return std::exchange(silent_workers_, {});
}

void RouterNode::BeginShutdown() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(shutting_down_, true)) return;
  }
  router_->BeginShutdown([this] {
    const std::lock_guard lock(mutex_);
    idle_ = true;
    loop_.Wake();
  });
  endpoints_->SetReady(false);
}

bool RouterNode::is_idle() const {
  const std::lock_guard lock(mutex_);
  return idle_;
}

}  // namespace baton
