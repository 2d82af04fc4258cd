#include "tests/sim/cluster/simulation.h"

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/sim/cluster/router_node.h"
#include "tests/sim/cluster/transport.h"
#include "tests/sim/cluster/worker_node.h"

namespace baton::sim {
namespace {

// Longer than any fault and the timeouts and restarts that follow it.
constexpr Duration kSettlingTime = 8s;
// With requests open, no token for this long is a hang.
constexpr Duration kHangTime = 10s;
// Far beyond what any scenario takes, unless something spins.
constexpr int kMaxEvents = 2'000'000;

class Simulation {
 public:
  Simulation(const Scenario& scenario, uint64_t seed, std::function<void(std::string_view)> log)
      : scenario_(scenario),
        world_(seed, scenario.max_latency, std::move(log)),
        workers_(scenario.workers.size()),
        routers_(scenario.num_routers) {}

  Outcome Run() {
    for (Host host = 0; host < std::ssize(workers_); ++host) StartWorker(host);
    for (int router = 0; router < scenario_.num_routers; ++router) StartRouter(router);
    for (const RequestSpec& request : scenario_.requests) {
      world_.loop().After(request.arrival, [this, &request] { Serve(request); });
    }
    for (const Fault& fault : scenario_.faults) {
      world_.loop().After(fault.time, [this, &fault] { Inject(fault); });
    }
    RunFor(scenario_.busy_time);
    Settle();

    const int64_t num_finished = CountOf("requests finished");
    for (const RequestSpec& request : scenario_.last_requests) Serve(request);
    Settle();
    world_.Require(CountOf("requests finished") == num_finished + scenario_.num_routers,
                   "the cluster has not recovered");

    for (WorkerNode& worker : worker_starts_) worker.CountTotals();
    // More than two is possible when one of them was draining, or was cut off from the router.
    const auto num_poisoned =
        std::ranges::count(worker_starts_, WorkerNode::Exit::kPoisoned, &WorkerNode::exit);
    if (num_poisoned > 0) world_.Count(absl::StrCat("runs where poison killed ", num_poisoned));
    return world_.outcome();
  }

 private:
  Host RouterHost(int router) const { return static_cast<Host>(workers_.size()) + router; }

  int64_t CountOf(std::string_view name) const {
    const auto found = world_.outcome().counts.find(name);
    return found == world_.outcome().counts.end() ? 0 : found->second;
  }

  void StartWorker(Host host) {
    const auto restart = [this, host] {
      if (workers_[host]->exit() == WorkerNode::Exit::kDrained) world_.Count("workers drained");
      world_.loop().After(world_.random().Skewed(20ms, 2s), [this, host] { StartWorker(host); });
    };
    const std::string worker_id = absl::StrCat("worker ", host, ".", worker_starts_.size());
    workers_[host] = &worker_starts_.emplace_back(world_, host, worker_id, scenario_.workers[host],
                                                  directory_, restart);
  }

  void StartRouter(int router) {
    routers_[router] =
        &router_starts_.emplace_back(world_, RouterHost(router), scenario_.dispatch, workers_);
  }

  void Serve(const RequestSpec& request) {
    RouterNode& router = *routers_[request.router];
    if (!router.process().alive()) return world_.Count("requests refused: no router");
    router.Serve(request);
  }

  void Inject(const Fault& fault) {
    world_.Trace(fault.worker,
                 absl::StrCat("fault: ", kFaultNames.at(static_cast<size_t>(fault.kind))));
    WorkerNode& worker = *workers_[fault.worker];
    RouterNode& router = *routers_[fault.router];
    switch (fault.kind) {
      case FaultKind::kCrash:
        return worker.Die(WorkerNode::Exit::kCrashed);
      case FaultKind::kPowerLoss:
        return worker.Die(WorkerNode::Exit::kPowerLost);
      case FaultKind::kFreeze:
        return worker.process().Freeze(fault.duration);
      case FaultKind::kSlowStep:
        return worker.SlowDownNextStep(fault.duration);
      case FaultKind::kSigterm:
        return worker.Sigterm();
      case FaultKind::kDrainByRouter:
        return router.Drain(fault.worker);
      case FaultKind::kCutFromRouter:
        return world_.Cut(fault.worker, RouterHost(fault.router), fault.duration);
      case FaultKind::kCutFromPeer:
        if (fault.worker != fault.peer) world_.Cut(fault.worker, fault.peer, fault.duration);
        return;
      case FaultKind::kDisturbTransfers:
        return world_.DisturbTransfers(fault.duration);
      case FaultKind::kRouterRestart:
        if (!router.process().alive()) return;
        router.Die();
        world_.Count("router restarts");
        return world_.loop().After(fault.duration / 10,
                                   [this, &fault] { StartRouter(fault.router); });
    }
  }

  void RunFor(Duration duration) {
    const TimePoint limit = world_.now() + duration;
    while (world_.ok() && world_.loop().RunNext(limit)) {
      world_.Require(++num_events_ < kMaxEvents, "the run spins");
    }
  }

  // Waits for every request to end, and then for the cluster to be as good as new.
  void Settle() {
    const auto busy = [](const RouterNode* router) { return router->num_clients() > 0; };
    TimePoint last_token_time = world_.now();
    while (world_.ok() && std::ranges::any_of(routers_, busy)) {
      const int64_t num_tokens = CountOf("tokens delivered");
      RunFor(100ms);
      if (CountOf("tokens delivered") > num_tokens) last_token_time = world_.now();
      world_.Require(world_.now() - last_token_time < kHangTime, "a request hangs");
    }
    RunFor(kSettlingTime);
    for (WorkerNode* worker : workers_) worker->RequireIdle();
    for (RouterNode* router : routers_) router->RequireIdle();
  }

  const Scenario& scenario_;
  World world_;
  int num_events_ = 0;
  Transport::Directory directory_;
  std::deque<WorkerNode> worker_starts_;
  std::deque<RouterNode> router_starts_;
  // The latest start of each.
  std::vector<WorkerNode*> workers_;
  std::vector<RouterNode*> routers_;
};

}  // namespace

Outcome Simulate(const Scenario& scenario, uint64_t seed,
                 std::function<void(std::string_view)> log) {
  // The scenario's numbers may have come from the same seed.
  return Simulation(scenario, ~seed, std::move(log)).Run();
}

}  // namespace baton::sim
