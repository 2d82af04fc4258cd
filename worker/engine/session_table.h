// Stands between the routers' sessions and the scheduler: turns their messages into sequences and
// leases, and what comes of those into each session's reports.
//
// Its driver passes in messages and transfer events, plans and commits the scheduler's steps, and
// after any of these sends TakeReports(). It calls Tick at next_tick().
//
// Pure: no clock, thread or I/O. Not thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "baton/v1/worker.pb.h"
#include "kernels/ops.h"
#include "worker/engine/adapter_table.h"
#include "worker/engine/errand_port.h"
#include "worker/engine/handoff_table.h"
#include "worker/engine/submit.h"
#include "worker/scheduler/scheduler.h"
#include "worker/transfer/handoff.h"

namespace baton {

class SessionTable {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // `scheduler` and the ports must outlive the table. Without `port`, hand-off is off; without
  // `errands`, no message may need one. Fetched blocks wait `lease_time` for their Submit.
  SessionTable(ServedModel model, std::chrono::nanoseconds lease_time, Scheduler& scheduler,
               TransferPort* port, ErrandPort* errands = nullptr, NamedAdapters adapters = {})
      : model_(std::move(model)),
        scheduler_(scheduler),
        errands_(errands),
        adapters_(std::move(adapters), errands),
        handoffs_(model_, lease_time, scheduler, port) {}

  // A session's first message, which may be empty, opens it. Pings are not answered here.
  void Apply(SessionId id, const v1::RouterMessage& message, Time now);
  // Ends the session's sequences and leases.
  void Close(SessionId id);
  // Takes a PinBlocks, an UnpinBlocks or a FetchDone.
  template <typename Event>
  void OnTransferEvent(const Event& event, Time now) {
    handoffs_.On(event, now);
  }
  void OnErrandDone(const MatcherMade& made);
  void OnErrandDone(const AdapterLoaded& loaded);

  // Notes which sequences a new step has admitted.
  void OnPlanned(const StepPlan& plan, Time now);
  // For a step that is the only one in flight.
  void FillMasks(const StepPlan& plan, std::span<uint32_t> masks);
  // Follows every Scheduler::Commit. Adds the step's tokens to the next reports.
  void OnCommitted(std::span<const TokenOutput> outputs, std::span<const SampleResult> results);

  // Ends the leases that have expired. Calling it more often does no harm.
  void Tick(Time now) { handoffs_.ExpireLeases(now); }
  std::optional<Time> next_tick() const { return handoffs_.next_expiry(); }

  // One for each session that has news.
  std::vector<std::pair<SessionId, v1::Report>> TakeReports();

  // From now on reports say so, and new fetches are refused. Submits are still served.
  void Drain() { draining_ = true; }
  bool draining() const { return draining_; }
  // Whether it is draining, with no sequence left and no send in progress.
  bool drained() const {
    return draining_ && routes_.empty() && parked_.empty() && !handoffs_.sending();
  }
  // In the scheduler, or before it.
  int num_waiting() const { return scheduler_.num_waiting() + static_cast<int>(parked_.size()); }

  const HandoffCounters& handoff_counters() const { return handoffs_.counters(); }
  // Aborts if the table and the scheduler disagree.
  void CheckInvariants() const;

 private:
  // What every report repeats.
  struct Condition {
    int num_running = 0;
    int num_waiting = 0;
    int num_used_blocks = 0;
    int64_t num_prefill_tokens = 0;
    bool draining = false;

    friend bool operator==(const Condition&, const Condition&) = default;
  };

  struct Session {
    // By the id that the router gave.
    std::map<uint64_t, SequenceId> sequences;
    v1::Report report;
    // Unset before the first report.
    std::optional<Condition> reported_condition;
    std::string reported_transport;
    // Changes of the adapters, and fills of slots. The Hello stands for none.
    int64_t reported_adapter_changes = 0;
  };

  // A session, and the sequence id that it chose.
  using SequenceKey = std::pair<SessionId, uint64_t>;

  // Where a sequence's output goes.
  struct Route {
    SequenceKey key;
    Session* session = nullptr;
    int num_logprobs = -1;
    int num_prompt_logprobs = -1;
    std::shared_ptr<SequenceChain> chain;
    std::shared_ptr<GrammarMatcher> matcher;
    // Until the sequence is first admitted.
    std::optional<Time> queued_since;
    // From then until its first token.
    std::optional<v1::Admission> admission;
    google::protobuf::RepeatedPtrField<v1::SampledLogprobs> prompt_logprobs;
  };

  // A sequence that the scheduler does not have yet.
  struct Parked {
    SequenceKey key;
    SequenceRequest request;
    uint64_t fetch_id = 0;
    Time since;
    std::shared_ptr<MatcherSlot> matcher;  // Null without a grammar.
    std::string adapter_digest;
  };

  void Park(SessionId id, const v1::Submit& submit, Time now);
  // Also finds its adapter.
  bool IsReady(Parked& parked) const;
  void StartReady();
  absl::Status Start(Parked& parked);
  void ConsumeLease(SessionId id, uint64_t fetch_id);
  // Returns whether there was such a sequence.
  bool Cancel(SequenceKey key);
  void ReportError(SequenceKey key, const absl::Status& status);

  const ServedModel model_;
  Scheduler& scheduler_;
  ErrandPort* const errands_;
  AdapterTable adapters_;
  HandoffTable handoffs_;
  std::map<SessionId, Session> sessions_;
  absl::flat_hash_map<SequenceId, Route> routes_;
  std::list<Parked> parked_;  // Oldest first.
  bool draining_ = false;
};

}  // namespace baton
