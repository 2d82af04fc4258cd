// One start of a router: the real dispatcher between its clients and its streams to the workers.
//
// It judges the dispatcher by what crosses those streams, and keeps its own books to do so.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "router/dispatch/dispatcher.h"
#include "tests/sim/cluster/scenario.h"
#include "tests/sim/cluster/worker_node.h"
#include "tests/sim/cluster/world.h"

namespace baton::sim {

class RouterNode {
 public:
  // `workers` has the latest start on each worker host, and must outlive the router.
  RouterNode(World& world, Host host, const DispatchOptions& options,
             const std::vector<WorkerNode*>& workers);

  Process& process() { return process_; }
  // Those that have not ended.
  int num_clients() const { return static_cast<int>(clients_.size()); }

  // `request` must outlive the router, which must be alive.
  void Serve(const RequestSpec& request);
  // As `baton drain` does. Does nothing if it has no stream to that host.
  void Drain(Host worker);
  // Its clients lose their streams.
  void Die();

  // Nothing may be left of any request, and it must know every worker and all that it caches.
  void RequireIdle();

 private:
  struct Client {
    const RequestSpec* spec = nullptr;
    // By choice, for those that have not ended: the tokens delivered.
    std::map<int, int> num_delivered;
    // Workers that were lost while they had it: in all, and since its last token.
    int num_workers_lost = 0;
    int num_workers_lost_in_a_row = 0;
    // Those that it brought down for the router to see: they neither drained nor fell silent.
    int num_workers_killed = 0;
  };

  struct Link {
    WorkerId id = 0;
    WorkerNode& worker;
    Pipe to_worker;
    Pipe to_router;
    SessionId session = 0;
    // From the Hello until either side ends the stream.
    bool open = false;
    bool ended = false;
    bool draining = false;
    TimePoint last_heard;
    // What the worker has been told to keep and not to give up.
    std::map<uint64_t, RequestId> sequences;
    std::set<uint64_t> fetches;
    // By the worker's cache events.
    std::set<std::string> cached;
  };

  void Dial(Host host);
  void OnMessage(Link& link, const v1::WorkerMessage& message);
  void OnReport(Link& link, const v1::Report& report);
  // Returns whether the choice has met its stop string.
  bool Deliver(const Progress& progress);
  void OnStreamEnd(Link& link);
  void Hangup(Link& link);
  std::set<Client*> ClientsOn(const Link& link);

  void Dispatch();
  void Send(Link& link, const v1::RouterMessage& message);
  void CheckSubmit(const v1::Submit& submit);
  void OnDrop(Link& link);
  void OnFailure(RequestId id, const absl::Status& status);
  void OnRefusal(const absl::Status& status);
  void UpdateOutage();
  bool HasWaitedForAWorker() const;
  void End(RequestId id, std::string_view how);

  World& world_;
  const DispatchOptions options_;
  const std::vector<WorkerNode*>& workers_;
  Process process_;
  Dispatcher dispatcher_;
  Alarm alarm_;
  // By id.
  std::deque<Link> links_;
  std::map<RequestId, Client> clients_;
  int num_tokenizing_ = 0;
  // Since when no worker has served; unset while one does.
  std::optional<TimePoint> outage_since_ = TimePoint();
};

}  // namespace baton::sim
