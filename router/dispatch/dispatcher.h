// Decides which requests are admitted, and which worker runs each of them when.
//
// Pure: events go in through the methods, decisions come out of Dispatch, and time is an argument.
// The same calls give the same decisions. One thread owns it.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "baton/v1/worker.pb.h"

namespace baton {

using RequestId = uint64_t;
using WorkerId = uint64_t;
using TimePoint = std::chrono::steady_clock::time_point;

// What workers run for one request: `num_choices` sequences that differ only in their choice.
struct Job {
  // Holds the prompt. The dispatcher fills in sequence_id and sampler.choice.
  v1::Submit submit;
  int num_choices = 1;
};

// An output of a choice that is still wanted.
struct Progress {
  RequestId request = 0;
  int choice = 0;
  // Points into the report.
  const v1::SequenceOutput* output = nullptr;
};

struct Decisions {
  struct Message {
    WorkerId worker = 0;
    v1::RouterMessage message;
  };
  struct Placement {
    RequestId request = 0;
    std::chrono::steady_clock::duration time_in_queue{};
  };
  struct Failure {
    RequestId request = 0;
    absl::Status status;
  };

  // To be sent in order. All choices of a request are in one message.
  std::vector<Message> messages;
  std::vector<Placement> placements;
  // Requests that the dispatcher has given up and forgotten.
  std::vector<Failure> failures;
};

// The workers of one model, summed.
struct PoolStats {
  int num_workers = 0;
  int64_t num_blocks = 0;
  int64_t num_used_blocks = 0;
};

class Dispatcher {
 public:
  // `max_queued_requests` is per model.
  explicit Dispatcher(int max_queued_requests) : max_queued_requests_(max_queued_requests) {}

  // How many of this router's sequences a worker is given before further requests wait here. The
  // few beyond max_num_seqs fill a freed slot without a round trip; the rest stay in the router,
  // where they can still go to whichever worker frees first.
  static int Window(int max_num_seqs);

  void AddWorker(WorkerId id, const v1::Hello& hello);
  // Fails the worker's requests with `status`, and the model's queue too if no worker is left.
  void RemoveWorker(WorkerId id, const absl::Status& status);

  // Admits a request that is yet to be tokenized, so that this work is bounded too. UNAVAILABLE if
  // the model has no worker; RESOURCE_EXHAUSTED if its workers and its queue are full.
  absl::Status Reserve(std::string_view model);
  // Each reservation ends in one of these two.
  void Release(std::string_view model);
  void Enqueue(RequestId id, std::string_view model, Job job, TimePoint now);

  // These do nothing for what is unknown or has ended. Only a placed request can lose one choice.
  void Cancel(RequestId id);
  void CancelChoice(RequestId id, int choice);

  // Drops the outputs of cancelled sequences. A request is forgotten with its last choice.
  std::vector<Progress> ApplyReport(WorkerId id, const v1::Report& report);

  // Places queued requests, oldest first, and returns all that was decided since the last call.
  Decisions Dispatch(TimePoint now);

  PoolStats stats(std::string_view model) const;
  int num_requests() const { return static_cast<int>(requests_.size()); }

 private:
  // The workers and the queue of one model.
  struct Pool {
    // In the order they joined.
    std::vector<WorkerId> workers;
    // By a ticket that grows with each Enqueue, so that a cancel needs no search.
    std::map<uint64_t, RequestId> queue;
    int num_reserved = 0;
    int64_t num_blocks = 0;
    int64_t num_used_blocks = 0;
  };

  struct Sequence {
    RequestId request = 0;
    int choice = 0;
  };

  struct Worker {
    Pool* pool = nullptr;
    int max_num_seqs = 0;
    int num_blocks = 0;
    int num_used_blocks = 0;
    // Submitted, and neither finished nor cancelled.
    absl::flat_hash_map<uint64_t, Sequence> sequences;
    // Sequences of other routers, as of the last report.
    int num_foreign = 0;

    int num_own() const { return static_cast<int>(sequences.size()); }
  };

  struct Choice {
    // Set while a worker runs it.
    std::optional<uint64_t> sequence_id;
    // With the job, all the state that a choice has: a Submit of both continues it anywhere.
    std::vector<int32_t> output_token_ids;
  };

  struct Request {
    Pool* pool = nullptr;
    v1::Submit submit;
    std::vector<Choice> choices;
    int num_running_choices = 0;
    uint64_t ticket = 0;
    TimePoint enqueue_time;
    // Unset while it is queued.
    std::optional<WorkerId> worker;
  };

  Pool& PoolOf(std::string_view model);
  std::optional<WorkerId> ChooseWorker(const Pool& pool) const;
  void Place(RequestId id, WorkerId worker_id, TimePoint now);
  // Forgets a running choice, and with the last one the request.
  void EndChoice(RequestId id, int choice);
  void Fail(RequestId id, const absl::Status& status);

  int max_queued_requests_;
  // Never shrinks, so that pointers to pools stay valid.
  std::map<std::string, Pool, std::less<>> pools_;
  absl::flat_hash_map<WorkerId, Worker> workers_;
  absl::flat_hash_map<RequestId, Request> requests_;
  uint64_t next_ticket_ = 0;
  uint64_t next_sequence_id_ = 1;
  Decisions decisions_;
};

// UNAVAILABLE, naming the model.
absl::Status NoWorkerError(std::string_view model);

}  // namespace baton
