// The order in which a model's waiting requests are placed.
//
// Resumed requests go first, then lower priority values. Within a priority, the next request is the
// oldest of the caller that has been served the fewest tokens, so queueing more gains a caller
// nothing. Neither does having been idle. A request is known from Push to Remove, waiting or not,
// and a caller only while it has such a request.
//
// Pure: no clock, thread or I/O. Not thread-safe. Every change takes O(log n) time.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <tuple>

#include "absl/container/flat_hash_map.h"

namespace baton {

using RequestId = uint64_t;

class FairQueue {
 public:
  FairQueue() = default;
  // Not copyable, since requests point into the maps.
  FairQueue(FairQueue&&) = default;
  FairQueue& operator=(FairQueue&&) = default;

  // The id must not be known.
  void Push(RequestId id, int priority, std::string_view caller);

  // The request to place next. The queue must not be empty.
  RequestId Front() const;
  // Takes Front out of the line, but keeps it known. Charge its prompt before the next Front.
  void Pop();
  // Counts tokens, of prompt or output, as served to the request's caller. Does nothing for an
  // unknown request.
  void Charge(RequestId id, int64_t num_tokens);
  // Puts a popped request back, ahead of all that have not run yet. Does nothing if it is waiting.
  void Resume(RequestId id);
  // Forgets a request that has ended, waiting or not. Does nothing for an unknown one.
  void Remove(RequestId id);

  // These two count waiting requests only.
  bool empty() const { return size_ == 0; }
  int size() const { return size_; }
  // A caller counts once for each priority at which it has requests.
  int num_callers() const;

 private:
  // The requests of one caller at one priority.
  struct Account {
    // In tokens, on the scale of its level's clock.
    double served = 0;
    int num_requests = 0;
    // By ticket.
    std::map<uint64_t, RequestId> waiting;
  };
  using Accounts = std::map<std::string, Account, std::less<>>;

  // One priority.
  struct Level {
    // What a caller that always had work would have been served by now. Callers join the line no
    // earlier than this.
    double clock = 0;
    Accounts accounts;
  };
  using Levels = std::map<int, Level>;

  enum class State : uint8_t { kWaiting, kPopped, kResumed };

  struct Request {
    Levels::iterator level;
    Accounts::iterator account;
    // Grows with each Push.
    uint64_t ticket = 0;
    State state = State::kWaiting;
  };

  // Priority, tokens served, and the ticket of the oldest waiting request.
  using Turn = std::tuple<int, double, uint64_t>;

  // An account must be out of the line while its turn changes.
  void LeaveLine(const Request& request);
  void JoinLine(const Request& request);
  void StopWaiting(Request& request);

  Levels levels_;
  absl::flat_hash_map<RequestId, Request> requests_;
  // The oldest waiting request of each account that has one.
  std::map<Turn, RequestId> line_;
  // By priority and ticket.
  std::map<std::tuple<int, uint64_t>, RequestId> resumed_;
  uint64_t next_ticket_ = 0;
  int size_ = 0;
};

}  // namespace baton
