// Owns the dispatcher and carries out its decisions: sends to workers, writes to clients' buffers
// and tells the observer. Every request that reaches it ends exactly once. Only the router's thread
// calls it, and calls Decide and then Announce after each event.
//
// What the dispatcher calls a request is here a job, of which a client's request may have many.
// The first has the place in the queue that the request was admitted with. The others wait here
// while the queue is full, ahead of new requests.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "router/active_request.h"
#include "router/dispatch/dispatcher.h"
#include "router/observer.h"
#include "router/prepare.h"
#include "router/router.h"
#include "router/served_model.h"

namespace baton {

class Coordinator {
 public:
  explicit Coordinator(const RouterOptions& options);

  void AddWorker(WorkerId id, std::string address, const v1::Hello& hello,
                 std::shared_ptr<const ServedModel> model, std::shared_ptr<WorkerChannel> channel,
                 TimePoint now);
  void RemoveWorker(WorkerId id, const absl::Status& status, TimePoint now);
  // Streams that go on keep their new tokens until PublishDeltas.
  void ApplyReport(WorkerId id, const v1::Report& report, TimePoint now);
  void PublishDeltas(TimePoint now);
  void ApplyPong(WorkerId id, TimePoint now) { dispatcher_.ApplyPong(id, now); }
  void Drain(WorkerId id, TimePoint now) { dispatcher_.Drain(id, now); }

  // Ends a request without admitting it. `model` is empty if it names no served one.
  void Reject(const Arrival& arrival, std::string_view model, absl::Status status, TimePoint now);
  // Reports a request that never came as far as the router.
  void CountRejection(absl::StatusCode code, std::string request_id);
  // Either ends the request, or returns true and holds a place in the queue for Start.
  bool Admit(const Arrival& arrival, const ServedModel& model, TimePoint now);
  void Start(Arrival arrival, std::shared_ptr<const ServedModel> model,
             absl::StatusOr<PreparedRequest> prepared, TimePoint now);
  // Does nothing before Start, which looks for itself whether the caller has left.
  void Cancel(RequestId id, TimePoint now);
  // Ends the model's requests that have been started.
  void FailRequests(std::string_view model, const absl::Status& status, TimePoint now);

  // Acts on deadlines, places what can be placed and sends to the workers. Returns the silent ones,
  // which it has removed.
  std::vector<Decisions::Drop> Decide(TimePoint now);
  // Reports the gauges, and lets clients know of the endings since the last call.
  void Announce();

  const Dispatcher& dispatcher() const { return dispatcher_; }
  // Whether every admitted request has ended.
  bool idle() const;

 private:
  // Held back until the observer is up to date, so that a client that has its reply finds it in the
  // metrics.
  struct Ending {
    std::shared_ptr<OutputBuffer> buffer;
    absl::StatusOr<v1::Completion> last_output;
  };

  struct Gauges {
    ModelGauges current;
    ModelGauges reported;
  };

  struct Worker {
    std::shared_ptr<const ServedModel> model;
    std::shared_ptr<WorkerChannel> channel;
    // It is sent with the first grammar.
    bool has_vocabulary = false;
  };

  using JobId = RequestId;

  struct OpenRequest {
    std::unique_ptr<ActiveRequest> active;
    // Those that the dispatcher has.
    std::set<JobId> jobs;
  };

  struct OpenJob {
    RequestId request = 0;
    SequenceIndex first;
    int num_unfinished = 0;
    double queue_seconds = 0;
  };

  // Uses up a reservation.
  void EnqueueDueJob(RequestId id, TimePoint now);
  // Enqueues as many due jobs as there is room for. Returns whether it has changed anything.
  bool EnqueueBacklog(TimePoint now);
  void CarryOut(Decisions& decisions, TimePoint now);
  // Returns the request that has advanced, if one has.
  std::optional<RequestId> Advance(const Progress& progress, TimePoint now, StepStats& step);
  // Returns false if the client has left too much unread.
  static bool PushDelta(ActiveRequest& request);
  void End(RequestId id, Outcome outcome, absl::StatusOr<v1::Completion> last_output,
           TimePoint now);
  void EndUnstarted(const Arrival& arrival, std::string_view model, Outcome outcome,
                    absl::Status status, TimePoint now);
  void ReportEnd(std::string_view model, const RequestStats& stats);
  void ReportGauges();

  Observer& observer_;
  std::function<void(std::string_view, const RequestStats&)> on_request_end_;
  size_t max_stream_buffer_bytes_;
  Dispatcher dispatcher_;
  absl::flat_hash_map<WorkerId, Worker> workers_;
  absl::flat_hash_map<RequestId, OpenRequest> requests_;
  absl::flat_hash_map<JobId, OpenJob> jobs_;
  JobId next_job_id_ = 1;
  // The requests that have due jobs, oldest first.
  std::set<RequestId> backlog_;
  // By model.
  std::map<std::string, Gauges, std::less<>> gauges_;
  // Those that have advanced since PublishDeltas; some more than once.
  std::vector<RequestId> advanced_;
  std::vector<Ending> endings_;
};

}  // namespace baton
