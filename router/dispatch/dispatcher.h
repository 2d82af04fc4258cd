// Decides which requests are admitted, which worker runs each of them when, and where they go on
// when a worker dies, hangs, drains or fills up.
//
// Pure: events go in through the methods, decisions come out of Dispatch, and time is an argument.
// The same calls give the same decisions. One thread owns it, and calls Dispatch after each event
// and at next_deadline().
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "baton/v1/admin.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/dispatch/decisions.h"
#include "router/dispatch/dispatch_options.h"
#include "router/dispatch/prefix_index.h"

namespace baton {

// What workers run for one request: `num_choices` sequences that differ only in their choice.
struct Job {
  // Holds the prompt and the priority. The dispatcher fills in sequence_id, fetch_id and
  // sampler.choice.
  v1::Submit submit;
  int num_choices = 1;
  // Among equal priorities, callers share the workers evenly.
  std::string caller;
  // The prompt of `submit`, hashed under Dispatcher::HashSchemes to spare the dispatcher's thread
  // that work. May be left empty.
  HashedPrompt hashed_prompt;
};

// The workers of one model, summed.
struct PoolStats {
  int num_workers = 0;
  int64_t num_blocks = 0;
  int64_t num_used_blocks = 0;
  // Workers that are not draining.
  int num_serving = 0;
  // Whether new requests are taken: a worker serves, or they may still wait for one.
  bool open = false;
};

class Dispatcher {
 public:
  explicit Dispatcher(const DispatchOptions& options);
  ~Dispatcher();

  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  // How many of this router's sequences a worker is given before further requests wait here. The
  // few beyond max_num_seqs fill a freed slot without a round trip; the rest stay in the router,
  // where they can still go to whichever worker frees first.
  static int Window(int max_num_seqs);

  // The id must be new; `address` is for people. max_num_seqs, block_size and num_blocks must be
  // positive. The methods below need a worker that has been neither removed nor dropped.
  void AddWorker(WorkerId id, std::string address, const v1::Hello& hello, TimePoint now);
  // Its requests continue elsewhere. Those that may not are failed with `status`.
  void RemoveWorker(WorkerId id, const absl::Status& status, TimePoint now);
  // Drops the outputs of cancelled and moved sequences. A request is forgotten with its last
  // choice.
  std::vector<Progress> ApplyReport(WorkerId id, const v1::Report& report, TimePoint now);
  // Pings must be answered: nothing is placed on a worker until it has been heard from again.
  void ApplyPong(WorkerId id, TimePoint now);
  // Tells the worker to drain, and treats it as draining from now on.
  void Drain(WorkerId id, TimePoint now);

  // Admits a request that is yet to be tokenized, so that this work is bounded too. UNAVAILABLE if
  // the model is not open; RESOURCE_EXHAUSTED if its workers and its queue are full.
  absl::Status Reserve(std::string_view model);
  // Each reservation ends in one of these two.
  void Release(std::string_view model);
  void Enqueue(RequestId id, std::string_view model, Job job, TimePoint now);

  // These do nothing for what is unknown or has ended.
  void Cancel(RequestId id);
  void CancelChoice(RequestId id, int choice);
  // Fails every request of the model, running or not.
  void FailRequests(std::string_view model, const absl::Status& status);

  // Acts on deadlines, places queued requests and starts hand-offs. Returns all that was decided
  // since the last call.
  Decisions Dispatch(TimePoint now);
  // When Dispatch is due even if nothing happens. After Dispatch(now), it is later than `now`.
  std::optional<TimePoint> next_deadline() const;

  // Those under which placement will hash the model's prompts.
  std::vector<HashScheme> HashSchemes(std::string_view model) const;
  PoolStats stats(std::string_view model) const;
  v1::ClusterStatus status() const;
  int num_requests() const;
  int num_handoffs() const;

  // Aborts if the tables disagree with each other. Slow; for tests.
  void CheckInvariants() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// UNAVAILABLE, naming the model.
absl::Status NoWorkerError(std::string_view model);

}  // namespace baton
