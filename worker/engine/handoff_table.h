// Stands between the scheduler's blocks and the hand-off protocol: keeps the leases of the fetches
// that routers order, and the pins of those that peers make.
//
// The transport copies beside the device's stream. So it is given blocks only once the last step
// that writes or spills them has committed, which is mostly at once.
//
// Pure: no clock, thread or I/O. Not thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"
#include "worker/engine/submit.h"
#include "worker/scheduler/scheduler.h"
#include "worker/transfer/handoff.h"

namespace baton {

// One router's stream.
using SessionId = uint64_t;

// The way to a Handoff, on this thread or another. No call may call the table back.
class TransferPort {
 public:
  virtual ~TransferPort() = default;

  // One that has never been used.
  virtual LeaseId NewLease() = 0;
  virtual void Fetch(FetchOrder order) = 0;
  virtual void Cancel(LeaseId lease) = 0;
  virtual void Pinned(LeaseId lease, std::vector<int32_t> blocks) = 0;
  // For Report.transport.
  virtual std::string transport() const = 0;
};

// Totals since the start.
struct HandoffCounters {
  int64_t blocks_sent = 0;
  int64_t blocks_received = 0;
  int64_t fetches_failed = 0;
  double fetch_seconds = 0;
};

class HandoffTable {
 public:
  // A session, and the fetch id that it chose.
  using FetchKey = std::pair<SessionId, uint64_t>;

  // The references must outlive the table. Without a `port`, hand-off is off.
  HandoffTable(const ServedModel& model, std::chrono::nanoseconds lease_time, Scheduler& scheduler,
               TransferPort* port)
      : model_(model), lease_time_(lease_time), scheduler_(scheduler), port_(port) {}

  // From the routers.
  void Fetch(SessionId session, const v1::Fetch& fetch, HandoffTime now);
  // Answers a Fetch with an error, and leaves the lease that it names as it is.
  void Refuse(const FetchKey& key, const absl::Status& status);
  // Unset if there is no such lease, or it has ended.
  std::optional<HoldId> FindHold(const FetchKey& key) const;
  // Ends a lease for the Submit that named it, which does not wait for a transfer under way.
  void Consume(const FetchKey& key);
  void Release(const FetchKey& key);
  void ReleaseAll(SessionId session);

  // From the protocol.
  void On(const PinBlocks& pin, HandoffTime now);
  void On(const UnpinBlocks& unpin, HandoffTime now);
  void On(const FetchDone& done, HandoffTime now);

  // Passes on the blocks whose steps have now committed.
  void StartReady();
  void ExpireLeases(HandoffTime now);
  std::optional<HandoffTime> next_expiry() const;

  std::vector<std::pair<SessionId, v1::FetchResult>> TakeResults() {
    return std::exchange(results_, {});
  }

  bool sending() const { return !pins_.empty(); }
  // That of the latest transfer to end; empty before the first.
  const std::string& transport() const { return transport_; }
  const HandoffCounters& counters() const { return counters_; }
  // Aborts unless each of the scheduler's holds has one owner here.
  void CheckInvariants() const;

 private:
  struct Lease {
    const Hold* hold = nullptr;
    // While it is being filled, during which it does not expire.
    std::optional<LeaseId> transfer;
    HandoffTime expiry;
  };

  // Outlives its lease if need be: the blocks are the transport's until its FetchDone.
  struct Transfer {
    const Hold* hold = nullptr;
    std::optional<FetchKey> owner;
    // Until it has been passed on, which is after this step.
    std::optional<FetchOrder> order;
    StepNumber after_step = 0;
    // What to report if the transport does all that it is asked.
    absl::Status status;
  };

  struct Pin {
    const Hold* hold = nullptr;
    // Until the protocol has been answered.
    std::optional<StepNumber> after_step;
  };

  absl::Status CheckFetch(const FetchKey& key) const;
  v1::FetchResult& AddResult(const FetchKey& key, const absl::Status& status);

  const ServedModel& model_;
  const std::chrono::nanoseconds lease_time_;
  Scheduler& scheduler_;
  TransferPort* const port_;

  std::map<FetchKey, Lease> leases_;
  std::map<LeaseId, Transfer> transfers_;
  std::map<LeaseId, Pin> pins_;
  std::vector<std::pair<SessionId, v1::FetchResult>> results_;
  std::string transport_;
  HandoffCounters counters_;
};

}  // namespace baton
