// The core that gRPC and HTTP share: it validates and tokenizes requests, places them on workers
// and turns the workers' tokens back into text. It speaks the messages of inference.proto, with the
// errors listed there.
//
// Every method is safe from any thread and returns without waiting. Callbacks run on one of the
// router's threads, or inside the call that takes them, and must not block.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "baton/v1/admin.pb.h"
#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/dispatch/dispatcher.h"
#include "router/generation.h"
#include "router/observer.h"

namespace baton {

class ServedModel;

struct RouterOptions {
  // Routing, the queue's bound, failover and timeouts.
  DispatchOptions dispatch;
  // Threads that render templates and tokenize.
  int num_text_threads = 2;
  // Output that a stream's client may leave unread, as serialized. Beyond it the request ends with
  // RESOURCE_EXHAUSTED.
  size_t max_stream_buffer_bytes = size_t{1} << 20;
  // Whether a special token that is typed in a chat message, such as "<|im_end|>", stays plain
  // text. If not it becomes that token, as in transformers.
  bool escape_special_tokens = false;

  // These five are called on the router's thread, at any time until its destructor has returned.
  // May be null.
  Observer* observer = nullptr;
  // Called after each Observer::OnRequestEnd, with the same arguments. May be empty.
  std::function<void(std::string_view model, const RequestStats& stats)> on_request_end;
  // Called after a worker was accepted, was lost or began to drain, with how many now serve: those
  // that are not draining. May be empty.
  std::function<void(int num_workers)> on_workers_changed;
  // Called when a worker's model card cannot be served. May be empty.
  std::function<void(std::string_view address, const absl::Status& cause)> on_worker_refused;
  // Called when a worker is dropped for its silence, so that whoever owns the process can kill it.
  // May be empty.
  std::function<void(std::string_view address)> on_worker_silent;
};

// The router's way to one attached worker. Called from one router thread, and must not block.
class WorkerChannel {
 public:
  virtual ~WorkerChannel() = default;

  // Messages must arrive in order. They may be dropped once the worker is lost.
  virtual void Send(v1::RouterMessage message) = 0;
  // The router will not use this worker. The transport should end the stream.
  virtual void Refuse(const absl::Status& cause) = 0;
  // The worker has been silent for too long, and the router has given its requests to others. The
  // transport should end the stream and connect again.
  virtual void Drop(const absl::Status& cause) = 0;
};

class Router {
 public:
  template <typename T>
  using Callback = absl::AnyInvocable<void(absl::StatusOr<T>) &&>;

  explicit Router(RouterOptions options);
  // Does AbortRequests. Stop the servers and worker links first; only a Generation
  // may outlive the router.
  ~Router();

  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;

  // Every error, a refusal too, comes through Generation::Next. `request_id` is only passed on, to
  // RequestStats.
  Generation Generate(v1::GenerateRequest request, Delivery delivery, std::string request_id = {});
  Generation Chat(v1::ChatRequest request, Delivery delivery, std::string request_id = {});
  // Reports a request to generate that its transport has refused by itself, for its syntax or its
  // key, so that it too is counted and logged once.
  void CountRejection(absl::StatusCode code, std::string request_id);

  // `done` is called exactly once.
  void Tokenize(v1::TokenizeRequest request, Callback<v1::TokenizeResponse> done);
  void Detokenize(v1::DetokenizeRequest request, Callback<v1::DetokenizeResponse> done);

  // The models that have a worker or whose requests may still wait for one, by name.
  v1::ListModelsResponse ListModels() const;
  // The model that a request with this `name` would get, or its error.
  absl::StatusOr<std::shared_ptr<const ServedModel>> FindModel(std::string_view name) const;
  // Whether any worker serves that is not draining, and shutdown has not begun.
  bool ready() const;

  // Each `done` is called exactly once.
  void GetStatus(Callback<v1::ClusterStatus> done);
  // `done` is called when the worker has gone, however long that takes. NOT_FOUND if no worker has
  // that address or id; UNAVAILABLE if the worker falls silent instead, or AbortRequests comes
  // first.
  void Drain(v1::DrainRequest request, Callback<v1::DrainResponse> done);
  // As in admin.proto.
  void LoadAdapter(v1::LoadAdapterRequest request, Callback<v1::AdapterResponse> done);
  void UnloadAdapter(v1::UnloadAdapterRequest request, Callback<v1::AdapterResponse> done);
  // From now on ready() is false, and Generate and Chat get UNAVAILABLE. Open requests go on, with
  // failover. `on_idle` is called exactly once, when the last of them has ended; its client may
  // not have read all of the output yet.
  void BeginShutdown(absl::AnyInvocable<void() &&> on_idle);
  // Ends every open request and admin call with UNAVAILABLE, so that clients can be told before
  // the servers stop. Implies BeginShutdown.
  void AbortRequests();

  // The side that workers' transports call, in this order for each attachment. `address` names the
  // worker in logs and errors. A worker that reconnects gets a new id.
  WorkerId AttachWorker(std::string address, v1::Hello hello,
                        std::shared_ptr<WorkerChannel> channel);
  void DeliverReport(WorkerId worker, v1::Report report);
  void DeliverPong(WorkerId worker);
  // The worker's requests continue elsewhere. Does nothing for one that was refused or dropped.
  void DetachWorker(WorkerId worker, absl::Status cause);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace baton
