// Decides where work goes: which worker gets a waiting request, and which running sequences leave a
// prefill worker, a draining one or one whose cache is nearly full.
//
// Pure, and private to this folder.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <span>

#include "router/dispatch/cluster_state.h"
#include "router/dispatch/decisions.h"
#include "router/dispatch/dispatch_options.h"
#include "router/dispatch/handoff_stats.h"
#include "router/dispatch/handoffs.h"
#include "router/dispatch/placement.h"

namespace baton::dispatch {

class Planner {
 public:
  // All three must outlive this.
  Planner(ClusterState& state, Handoffs& handoffs, const DispatchOptions& options)
      : state_(state), handoffs_(handoffs), options_(options) {}

  // To be called when a worker has joined, reported or begun to drain.
  void Notice(const Worker& worker);
  // These measure how fast workers compute a prompt, and how fast they move one.
  void NoteFirstToken(const Request& request, const v1::Admission& admission, TimePoint now);
  void NoteFetch(const Worker& worker, const v1::FetchResult& result, TimePoint now);
  void RemoveWorker(WorkerId id);

  // Running sequences get room first, then resumed requests, then suspects, then new requests.
  void Plan(TimePoint now);

 private:
  // False if it must go on waiting.
  bool Place(Request& request, TimePoint now);
  void PlaceWaiting(Pool& pool, TimePoint now);
  // Returns whether it has begun to fetch a prefix to workers[destination]. Changes `views`.
  bool FetchPrefix(Request& request, std::span<WorkerView> views, size_t destination,
                   TimePoint now);

  void RecallUnstarted(Worker& worker, TimePoint now);
  void MoveAll(HandoffKind kind, Worker& source, TimePoint now);
  void Rebalance(Worker& source, TimePoint now);
  // False if no worker has room for it now. One to be rebalanced may still stay, if refused.
  bool Move(HandoffKind kind, Request& request, int choice, TimePoint now);

  ClusterState& state_;
  Handoffs& handoffs_;
  const DispatchOptions& options_;
  // The workers that may have sequences to give away, so that Plan need not look at the others.
  std::set<WorkerId> sources_;
  std::map<WorkerId, TimePoint> last_rebalanced_;
};

}  // namespace baton::dispatch
