// Stands between the sessions and the scheduler: turns mail into sequences, and their tokens into
// each session's reports. Called only by the engine's thread.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "baton/v1/worker.pb.h"
#include "kernels/ops.h"
#include "worker/engine/inbox.h"
#include "worker/engine/submit.h"
#include "worker/scheduler/scheduler.h"

namespace baton {

class SessionTable {
 public:
  // `scheduler` must outlive the table.
  SessionTable(ServedModel model, Scheduler& scheduler)
      : model_(std::move(model)), scheduler_(scheduler) {}

  void Apply(const Mail& mail);
  // Notes which sequences a new step has admitted.
  void OnPlanned(const StepPlan& plan);
  // Adds a committed step's tokens to the next reports.
  void OnCommitted(std::span<const TokenOutput> outputs, std::span<const SampleResult> results);
  // Reports to each session that has output, or has not heard of the present load.
  void SendReports();

 private:
  struct Load {
    int num_running = 0;
    int num_waiting = 0;
    int num_used_blocks = 0;

    friend bool operator==(const Load&, const Load&) = default;
  };

  struct Session {
    // By the id that the router gave.
    absl::flat_hash_map<uint64_t, SequenceId> sequences;
    v1::Report report;
    std::optional<Load> reported_load;
  };

  // Where a sequence's output goes.
  struct Route {
    Session* session = nullptr;
    uint64_t router_id = 0;
    int num_logprobs = -1;
    // Until the sequence is first admitted.
    std::optional<std::chrono::steady_clock::time_point> queued_since;
    // From then until its first token.
    std::optional<v1::Admission> admission;
  };

  void Submit(Session& session, const v1::Submit& submit,
              std::chrono::steady_clock::time_point posted);
  // Returns whether there was such a sequence.
  bool Cancel(Session& session, uint64_t router_id);

  const ServedModel model_;
  Scheduler& scheduler_;
  std::map<std::shared_ptr<ReportSink>, Session> sessions_;
  absl::flat_hash_map<SequenceId, Route> routes_;
};

}  // namespace baton
