// The router's side of the hand-offs in flight: one state machine for every kind.
//
// The destination is told to Fetch while the source keeps decoding, and again for the tail if that
// has grown. Then the source's sequence is cancelled and a new one is submitted with the lease. A
// prefix fetch is the same without a sequence to cancel. Every lease ends in a Submit that names
// it, in a release, or with its worker.
//
// Pure, and private to this folder.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "router/dispatch/cluster_state.h"
#include "router/dispatch/decisions.h"
#include "router/dispatch/dispatch_options.h"
#include "router/dispatch/handoff_stats.h"

namespace baton::dispatch {

// Whether blocks can go from one worker to another.
enum class Passage : uint8_t {
  kOpen,
  // Not just now: an end has too many hand-offs or owes a pong, or the last one failed.
  kBusy,
  // They keep failing, and it is too soon to try again.
  kBroken,
  // Never.
  kRefused,
};

class Handoffs {
 public:
  // Both must outlive this.
  Handoffs(ClusterState& state, const DispatchOptions& options)
      : state_(state), options_(options) {}

  Passage PassageBetween(const Worker& source, const Worker& destination, TimePoint now) const;

  // These two need an open passage. The second is for a request that has just left the queue.
  void Migrate(HandoffKind kind, Request& request, int choice, Worker& destination, TimePoint now);
  void FetchPrefix(Request& request, Worker& source, Worker& destination, int num_tokens,
                   TimePoint now);
  // Counts a hand-off that was wanted where the passage is broken or refused. The first refusal
  // between two workers also gives a warning that names the cause.
  void CountImpossible(HandoffKind kind, const Worker& source, const Worker& destination);

  void ApplyResult(const Worker& worker, const v1::FetchResult& result, TimePoint now);
  // For a choice or a request that is ending. Does nothing for id 0.
  void Abandon(uint64_t id);
  // Ends those to a worker that has begun to drain.
  void EndIncoming(const Worker& worker, TimePoint now);
  // Ends those to and from a worker that is about to be removed.
  void RemoveWorker(const Worker& worker, TimePoint now);

  // Fails those that are overdue.
  void Expire(TimePoint now);
  // Includes the ends of back-offs, when waiting hand-offs can start.
  std::optional<TimePoint> next_deadline() const;

  int size() const { return static_cast<int>(handoffs_.size()); }
  void CheckInvariants() const;

 private:
  struct Handoff {
    // Also its fetch_id.
    uint64_t id = 0;
    HandoffStats stats;
    Request* request = nullptr;
    // Whose tokens are fetched.
    int choice = 0;
    Worker* source = nullptr;
    Worker* destination = nullptr;
    // What it adds to the destination's num_incoming and incoming_tokens.
    int num_sequences = 0;
    int num_tokens = 0;
    int num_fetches = 0;
    // What the lease holds.
    int held_tokens = 0;
    TimePoint deadline;

    bool is_prefix_fetch() const { return stats.kind == HandoffKind::kPrefixFetch; }
  };

  // From one worker to another.
  struct Route {
    // In a row. Those that fail during one back-off count once.
    int num_failures = 0;
    TimePoint retry_time;
    bool refusal_logged = false;
  };

  // What becomes of the request.
  enum class Sequel : uint8_t {
    kSubmitWithLease,
    kSubmitWithoutLease,
    // A running choice stays where it is, and one that waited for a prefix is placed anew.
    kStay,
  };

  void Begin(Handoff handoff, int num_tokens, TimePoint now);
  void SendFetch(Handoff& handoff, int num_tokens, TimePoint now);
  void Fail(uint64_t id, const absl::Status& cause, Sequel fallback, TimePoint now);
  void Finish(uint64_t id, HandoffResult result, Sequel sequel, TimePoint now);
  // Undoes Begin, and counts the result.
  Handoff Take(uint64_t id, HandoffResult result);

  ClusterState& state_;
  const DispatchOptions& options_;
  std::map<uint64_t, Handoff> handoffs_;
  // A deadline and its hand-off, or the end of a back-off and 0.
  std::set<std::pair<TimePoint, uint64_t>> timers_;
  std::map<std::pair<WorkerId, WorkerId>, Route> routes_;
  uint64_t next_id_ = 1;
};

}  // namespace baton::dispatch
