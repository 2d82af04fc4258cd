#include "services/grpc/worker_link.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "baton/v1/worker.grpc.pb.h"
#include "grpcpp/grpcpp.h"
#include "router/router.h"
#include "services/grpc/channel.h"

namespace baton {
namespace {

// Between two streams. Connecting has its own backoff, in the channel.
constexpr std::chrono::milliseconds kRetryDelay(200);
// A refused worker may become acceptable, as when the last worker of an older model leaves, but
// each try costs a model card.
constexpr std::chrono::milliseconds kRetryDelayAfterRefusal(3000);
// Messages are joined only up to this size, so that a batch never passes the worker's limit.
constexpr size_t kMaxBatchBytes = size_t{4} << 20;

// One Attach call, from its start to its end. It carries the worker's messages to the router on
// gRPC's threads, and the router's to the worker without ever waiting.
class Stream final : public grpc::ClientBidiReactor<v1::RouterMessage, v1::WorkerMessage>,
                     public WorkerChannel,
                     public std::enable_shared_from_this<Stream> {
 public:
  Stream(Router& router, std::string address) : router_(router), address_(std::move(address)) {}

  // Returns why the call ended, once it has and the worker is detached. Unless `wait_for_ready`, it
  // ends at once if there is no connection to be had.
  absl::Status Run(v1::Worker::Stub& stub, bool wait_for_ready, const std::stop_token& stop) {
    context_.set_wait_for_ready(wait_for_ready);
    stub.async()->Attach(&context_, this);
    // Writes start outside any reaction, so the call must be kept open for them.
    AddHold();
    StartRead(&incoming_);
    StartCall();
    {
      const std::stop_callback on_stop(stop, [this] { context_.TryCancel(); });
      done_.WaitForNotification();
    }
    absl::Status status =
        stop.stop_requested() ? absl::CancelledError("the router is stopping") : EndStatus();
    if (worker_.has_value()) router_.DetachWorker(*worker_, status);
    return status;
  }

  // Valid after Run.
  bool was_attached() const { return worker_.has_value(); }
  bool was_refused() const {
    const std::lock_guard lock(mutex_);
    return !refusal_.ok();
  }

  void Send(v1::RouterMessage message) override {
    const size_t bytes = message.ByteSizeLong();
    std::unique_lock lock(mutex_);
    if (read_ended_) return;
    if (!outbox_.empty() && outbox_.back().bytes + bytes <= kMaxBatchBytes) {
      // This may move a submit ahead of a cancel, which is harmless: no id is used twice.
      outbox_.back().message.MergeFrom(message);
      outbox_.back().bytes += bytes;
    } else {
      outbox_.push_back({std::move(message), bytes});
    }
    if (!writing_) WriteNext(std::move(lock));
  }

  void Refuse(const absl::Status& cause) override {
    {
      const std::lock_guard lock(mutex_);
      refusal_ = cause;
    }
    context_.TryCancel();
  }

 private:
  struct Batch {
    v1::RouterMessage message;
    size_t bytes = 0;
  };

  void OnReadDone(bool ok) override {
    if (!ok) {
      std::unique_lock lock(mutex_);
      read_ended_ = true;
      if (!writing_) WriteNext(std::move(lock));
      return;
    }
    if (!worker_.has_value() && incoming_.has_hello()) {
      worker_ =
          router_.AttachWorker(address_, std::move(*incoming_.mutable_hello()), shared_from_this());
    } else if (worker_.has_value() && incoming_.has_report()) {
      router_.DeliverReport(*worker_, std::move(*incoming_.mutable_report()));
    } else {
      Refuse(absl::InternalError("it did not send one Hello and then Reports"));
    }
    StartRead(&incoming_);
  }

  // A failed write means that the call has ended, which the pending read reports.
  void OnWriteDone(bool) override { WriteNext(std::unique_lock(mutex_)); }

  void OnDone(const grpc::Status& status) override {
    call_status_ = FromGrpcStatus(status);
    done_.Notify();
  }

  // Called when no write is in flight. Starts one, or after the last read lets the call end.
  void WriteNext(std::unique_lock<std::mutex> lock) {
    if (read_ended_) {
      lock.unlock();
      RemoveHold();
      return;
    }
    writing_ = !outbox_.empty();
    if (!writing_) return;
    outgoing_ = std::move(outbox_.front().message);
    outbox_.pop_front();
    lock.unlock();
    StartWrite(&outgoing_);
  }

  absl::Status EndStatus() const {
    const std::lock_guard lock(mutex_);
    if (!refusal_.ok()) return refusal_;
    return call_status_.ok() ? absl::UnavailableError("it closed the stream") : call_status_;
  }

  Router& router_;
  const std::string address_;
  grpc::ClientContext context_;
  absl::Notification done_;
  // Written by reactions; read by Run after `done_`.
  absl::Status call_status_;
  std::optional<WorkerId> worker_;
  // gRPC's while a read or a write is in flight.
  v1::WorkerMessage incoming_;
  v1::RouterMessage outgoing_;

  mutable std::mutex mutex_;
  std::deque<Batch> outbox_;
  bool writing_ = false;
  bool read_ended_ = false;
  absl::Status refusal_;
};

// Returns early when a stop is requested.
void Sleep(std::chrono::milliseconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
}

void KeepAttached(Router& router, const std::string& address, const std::stop_token& stop) {
  const auto stub = v1::Worker::NewStub(OpenChannel(address));
  // The first try does not wait for a connection, so that a wrong address shows in the log.
  absl::Status last_status;
  while (!stop.stop_requested()) {
    const auto stream = std::make_shared<Stream>(router, address);
    const absl::Status status = stream->Run(*stub, /*wait_for_ready=*/!last_status.ok(), stop);
    if (stop.stop_requested()) return;

    const bool is_news = status != last_status;
    last_status = status;
    if (stream->was_refused()) {
      LOG_IF(ERROR, is_news) << "Refused worker " << address << ": " << status.message();
    } else if (stream->was_attached()) {
      LOG(WARNING) << "Lost worker " << address << ": " << status.message();
    } else {
      LOG_IF(INFO, is_news) << "Waiting for worker " << address << ": " << status.message();
    }
    Sleep(stream->was_refused() ? kRetryDelayAfterRefusal : kRetryDelay, stop);
  }
}

}  // namespace

// The thread only starts streams, and sleeps while one is open.
WorkerLink::WorkerLink(Router& router, std::string address)
    : thread_([&router, address = std::move(address)](const std::stop_token& stop) {
        KeepAttached(router, address, stop);
      }) {}

}  // namespace baton
