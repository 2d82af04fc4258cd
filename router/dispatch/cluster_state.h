// The dispatcher's tables of workers, requests and sequences, and the few steps that keep them in
// agreement with each other and with the messages sent. Policy lives in the files that use it.
//
// Pure, and private to this folder.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "baton/v1/worker.pb.h"
#include "router/dispatch/decisions.h"
#include "router/dispatch/fair_queue.h"
#include "router/dispatch/placement.h"
#include "router/dispatch/prefix_index.h"
#include "router/dispatch/recent_rate.h"

namespace baton::dispatch {

struct Pool;
struct Request;

// One attempt at a choice. Every attempt has a new id, so a late output of an old one is dropped.
struct Sequence {
  Request* request = nullptr;
  int choice = 0;
  // The lease that it was submitted with, if any.
  uint64_t fetch_id = 0;
  // What it was expected to compute before its first token.
  int prefill_tokens = 0;
  // Whether this attempt has produced a token.
  bool started = false;
};

struct Worker {
  WorkerId id = 0;
  std::string address;
  // Without the card's text assets, and with its present adapters.
  v1::Hello hello;
  Pool* pool = nullptr;

  // As of the last report.
  v1::Load load;
  std::string transport;
  // Sequences of other routers.
  int num_foreign = 0;
  bool draining = false;
  // By digest, whether the adapter is on the device.
  absl::flat_hash_map<std::string, bool> adapters;

  // Submitted, and neither finished nor cancelled. By id, so oldest first.
  std::map<uint64_t, Sequence> sequences;
  // Of those, the ones that have not started.
  int num_unstarted = 0;
  int64_t unstarted_tokens = 0;
  // Prefill tokens submitted since the last report.
  int64_t unreported_tokens = 0;

  // In flight, to or from it.
  int num_handoffs = 0;
  // What those to it will bring.
  int num_incoming = 0;
  int64_t incoming_tokens = 0;

  // It owes an answer to a ping, and is given no work until then.
  bool pinged = false;
  // Sequences with lower ids were submitted before it was last heard from.
  uint64_t heard_before_id = 0;
  // The suspect that it is trying. It is given no other work until that has started.
  const Request* trial = nullptr;

  int num_own() const { return static_cast<int>(sequences.size()) + num_incoming; }
  int64_t kv_tokens() const { return int64_t{hello.num_blocks()} * hello.block_size(); }
  void SetAdapters(const v1::AdapterList& list);
  // Whether it has the request's adapter, and its context and its cache are large enough for the
  // request at its longest.
  bool Fits(const Request& request) const;
  bool MustFillSlot(const Request& request) const;
  WorkerView View() const;
};

struct Choice {
  // With the job, all the state that a choice has: a Submit of these continues it anywhere.
  std::vector<int32_t> output_token_ids;
  std::optional<float> mirostat_mu;
  bool finished = false;
  // Set while a worker runs it.
  Worker* worker = nullptr;
  uint64_t sequence_id = 0;
  // Set while it is being moved.
  uint64_t handoff_id = 0;

  bool unplaced() const { return !finished && worker == nullptr; }
};

struct Request {
  RequestId id = 0;
  Pool* pool = nullptr;
  v1::Submit submit;
  HashedPrompt prompt;
  std::vector<Choice> choices;
  int num_unfinished = 0;

  // Set while it is in its pool's queue or among its suspects. Other choices may run meanwhile.
  std::optional<TimePoint> waiting_since;
  TimePoint last_placed;
  // Whether it has left the queue before.
  bool resumed = false;
  // Set while its unplaced choices wait for a prefix fetch.
  uint64_t handoff_id = 0;

  bool has_output = false;
  // See blame.h. Any token clears both.
  bool suspect = false;
  int strikes = 0;

  int num_unplaced() const;
  // The prompt and the output so far.
  int num_tokens(int choice) const;
  int64_t max_num_tokens() const { return int64_t{submit.token_ids_size()} + submit.max_tokens(); }
};

// The workers and the queue of one model.
struct Pool {
  std::string model;
  // Both in the order they joined.
  std::vector<Worker*> workers;
  std::vector<WorkerId> worker_ids;
  int num_serving = 0;
  int64_t num_blocks = 0;
  int64_t num_used_blocks = 0;

  PrefixIndex index;
  Placer placer;
  FairQueue queue;
  // Taken from the queue, and waiting for a worker to try them.
  std::set<RequestId> suspects;
  int num_reserved = 0;
  // What decides between fetching a prefix and computing it.
  RecentRate transfer_bytes;
  RecentRate prefill_tokens;

  // Set while no worker serves and requests still wait for one.
  std::optional<TimePoint> closing_time;
  // Why the last worker stopped serving.
  std::string outage;

  bool open() const { return num_serving > 0 || closing_time.has_value(); }
  int num_waiting() const { return queue.size() + static_cast<int>(suspects.size()); }
  // Element i is of workers[i].
  std::vector<WorkerView> Views() const;
};

class ClusterState {
 public:
  // A new message to the worker, valid until the next is made.
  v1::RouterMessage& NewMessage(const Worker& worker);
  void SendPing(Worker& worker);
  void SendRelease(const Worker& worker, uint64_t fetch_id);

  // Submits every unplaced choice in one message. The worker is taken to have the first
  // `cached_tokens`, under the lease `fetch_id` if that is not 0.
  void StartRequest(Request& request, Worker& worker, int cached_tokens, uint64_t fetch_id = 0);
  // Cancels a running choice and submits it to `destination`, likewise.
  void MoveChoice(Request& request, int choice, Worker& destination, int cached_tokens,
                  uint64_t fetch_id = 0);
  void AddOutput(Worker& worker, Sequence& sequence, const v1::SequenceOutput& output);
  // Both leave a running choice unplaced. The second is for one that its worker no longer has.
  void CancelSequence(Request& request, int choice);
  void ForgetSequence(Request& request, int choice);
  // Makes the request wait for a worker again, ahead of new ones.
  void Requeue(Request& request, TimePoint now);

  uint64_t next_sequence_id() const { return next_sequence_id_; }
  void CheckInvariants() const;

  // Never shrinks. Pointers into all three stay valid while the element exists.
  std::map<std::string, Pool, std::less<>> pools;
  absl::node_hash_map<WorkerId, Worker> workers;
  absl::node_hash_map<RequestId, Request> requests;
  Decisions decisions;

 private:
  // The last message if it goes to the worker, otherwise a new one. Only for cancels and releases,
  // which a worker applies last.
  v1::RouterMessage& LastMessage(const Worker& worker);
  void Submit(Request& request, int choice, Worker& worker, int cached_tokens, uint64_t fetch_id,
              v1::RouterMessage& message);

  uint64_t next_sequence_id_ = 1;
};

}  // namespace baton::dispatch
