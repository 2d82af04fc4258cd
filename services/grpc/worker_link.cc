#include "services/grpc/worker_link.h"

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status.h"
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
// An address that led to an attached worker may come to lead to another, as behind a balancer.
constexpr std::chrono::milliseconds kRetryDelayAfterDuplicate(30'000);
// A channel looks its name up again only after 30 s, and after up to 2 minutes if that has failed.
// So one that reaches no worker is replaced after this long.
constexpr std::chrono::milliseconds kChannelPatience(5000);
// Messages are joined only up to this size, so that a batch never passes the worker's limit.
constexpr size_t kMaxBatchBytes = size_t{4} << 20;

struct Ending {
  enum Kind {
    kUnreached,  // No Hello came.
    kDuplicate,  // Another link has the worker.
    kRefused,
    kDenied,  // It does not take this router's token or certificate.
    kLost,
    kDrained,
  };

  Kind kind = kUnreached;
  absl::Status cause;
  std::string worker_id;
};

void LogEnding(const std::string& address, const Ending& ending, bool is_news) {
  switch (ending.kind) {
    case Ending::kUnreached:
      LOG_IF(INFO, is_news) << "Waiting for worker " << address << ": " << ending.cause.message();
      break;
    case Ending::kDuplicate:
      LOG_IF(INFO, is_news) << "Worker " << address << " is attached under another address";
      break;
    case Ending::kRefused:
      LOG_IF(ERROR, is_news) << "Refused worker " << address << ": " << ending.cause.message();
      break;
    case Ending::kDenied:
      LOG_IF(ERROR, is_news) << "Worker " << address
                             << " refuses this router: " << ending.cause.message();
      break;
    case Ending::kLost:
      LOG(WARNING) << "Lost worker " << address << ": " << ending.cause.message();
      break;
    case Ending::kDrained:
      LOG(INFO) << "Worker " << address << " has left";
      break;
  }
}

// Returns early when a stop is requested.
void Sleep(std::chrono::milliseconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
}

}  // namespace

// One Attach call, from its start to its end. It carries the worker's messages to the router on
// gRPC's threads, and the router's to the worker without ever waiting.
//
// A write to a frozen peer can keep even a cancelled call open until the connection times out. So
// the stream owns itself until gRPC is done, and once it has an ending it leaves `link_` alone.
class WorkerLink::Stream final
    : public grpc::ClientBidiReactor<v1::RouterMessage, v1::WorkerMessage>,
      public WorkerChannel,
      public std::enable_shared_from_this<Stream> {
 public:
  explicit Stream(WorkerLink& link) : link_(link) {}

  // Returns once the stream has ended and the worker is detached. It ends at once if there is no
  // connection to be had.
  Ending Run(v1::Worker::Stub& stub, const std::stop_token& stop) {
    self_ = shared_from_this();
    link_.options_.dialer.Authorize(context_);
    stub.async()->Attach(&context_, this);
    // Writes start outside any reaction, so the call must be kept open for them.
    AddHold();
    StartRead(&incoming_);
    StartCall();

    std::unique_lock lock(mutex_);
    ended_.wait(lock, stop, [this] { return ending_.has_value(); });
    End(Ending::kLost, absl::CancelledError("the router is stopping"));
    lock.unlock();
    context_.TryCancel();
    if (worker_.has_value()) {
      link_.router_.DetachWorker(*worker_, ending_->cause);
      link_.attached_ = false;
      if (link_.options_.claims != nullptr) link_.options_.claims->Release(worker_id_);
    }
    return *ending_;
  }

  void Send(v1::RouterMessage message) override {
    const size_t bytes = message.ByteSizeLong();
    std::unique_lock lock(mutex_);
    if (read_ended_) return;
    if (!outbox_.empty() && outbox_.back().bytes + bytes <= kMaxBatchBytes) {
      // This may move a submit or a fetch ahead of a cancel or a release, which is harmless: no id
      // is used after its end.
      outbox_.back().message.MergeFrom(message);
      outbox_.back().bytes += bytes;
    } else {
      outbox_.push_back({std::move(message), bytes});
    }
    if (!writing_) WriteNext(std::move(lock));
  }

  void Refuse(const absl::Status& cause) override {
    const std::lock_guard lock(mutex_);
    End(Ending::kRefused, cause);
  }

  void Drop(const absl::Status& cause) override {
    const std::lock_guard lock(mutex_);
    End(Ending::kLost, cause);
  }

 private:
  struct Batch {
    v1::RouterMessage message;
    size_t bytes = 0;
  };

  void OnReadDone(bool ok) override {
    std::unique_lock lock(mutex_);
    if (!ok) {
      read_ended_ = true;
      if (!writing_) WriteNext(std::move(lock));
      return;
    }
    if (!ending_.has_value()) Deliver();
    lock.unlock();
    StartRead(&incoming_);
  }

  // A failed write means that the call has ended, which the pending read reports.
  void OnWriteDone(bool) override { WriteNext(std::unique_lock(mutex_)); }

  void OnDone(const grpc::Status& status) override {
    const std::shared_ptr<Stream> self = std::move(self_);
    const std::lock_guard lock(mutex_);
    const absl::Status cause =
        status.ok() ? absl::UnavailableError("it closed the stream") : FromGrpcStatus(status);
    if (absl::IsUnauthenticated(cause)) return End(Ending::kDenied, cause);
    if (!worker_.has_value()) return End(Ending::kUnreached, cause);
    End(status.ok() ? Ending::kDrained : Ending::kLost, cause);
  }

  // Under the mutex.
  void Deliver() {
    Router& router = link_.router_;
    if (!worker_.has_value() && incoming_.has_hello()) {
      worker_id_ = incoming_.hello().worker_id();
      if (link_.options_.claims != nullptr && !link_.options_.claims->Claim(worker_id_)) {
        return End(Ending::kDuplicate, absl::AlreadyExistsError(worker_id_));
      }
      link_.attached_ = true;
      worker_ = router.AttachWorker(link_.address_, std::move(*incoming_.mutable_hello()),
                                    shared_from_this());
    } else if (worker_.has_value() && incoming_.has_report()) {
      router.DeliverReport(*worker_, std::move(*incoming_.mutable_report()));
    } else if (worker_.has_value() && incoming_.has_pong()) {
      router.DeliverPong(*worker_);
    } else {
      End(Ending::kRefused, absl::InternalError("it did not send one Hello and then Reports"));
    }
  }

  // Under the mutex. The first ending stands.
  void End(Ending::Kind kind, const absl::Status& cause) {
    if (ending_.has_value()) return;
    ending_ = Ending{kind, cause, worker_id_};
    ended_.notify_one();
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

  WorkerLink& link_;
  std::shared_ptr<Stream> self_;
  grpc::ClientContext context_;
  // gRPC's while a read or a write is in flight.
  v1::WorkerMessage incoming_;
  v1::RouterMessage outgoing_;

  std::mutex mutex_;
  std::condition_variable_any ended_;
  // These three do not change once there is an ending.
  std::optional<Ending> ending_;
  std::optional<WorkerId> worker_;
  std::string worker_id_;
  std::deque<Batch> outbox_;
  bool writing_ = false;
  bool read_ended_ = false;
};

bool WorkerClaims::Claim(const std::string& worker_id) {
  const std::lock_guard lock(mutex_);
  return worker_ids_.insert(worker_id).second;
}

void WorkerClaims::Release(const std::string& worker_id) {
  const std::lock_guard lock(mutex_);
  worker_ids_.erase(worker_id);
  released_.notify_all();
}

void WorkerClaims::AwaitRelease(const std::string& worker_id, std::chrono::milliseconds patience,
                                const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  released_.wait_for(lock, stop, patience, [&] { return !worker_ids_.contains(worker_id); });
}

WorkerLink::WorkerLink(Router& router, std::string address, WorkerLinkOptions options)
    : router_(router),
      address_(std::move(address)),
      options_(std::move(options)),
      thread_([this](const std::stop_token& stop) { KeepAttached(stop); }) {}

void WorkerLink::KeepAttached(const std::stop_token& stop) {
  std::unique_ptr<v1::Worker::Stub> stub;
  std::chrono::steady_clock::time_point replace_at;
  // Since the worker was last attached. A name's addresses may fail in turn, each in its own words.
  std::set<std::string> logged_causes;
  for (; !stop.stop_requested(); Sleep(kRetryDelay, stop)) {
    if (!reconnects_) continue;
    if (const auto now = std::chrono::steady_clock::now(); stub == nullptr || now >= replace_at) {
      stub = v1::Worker::NewStub(options_.dialer.Open(address_));
      replace_at = now + kChannelPatience;
    }
    const Ending ending = std::make_shared<Stream>(*this)->Run(*stub, stop);
    if (stop.stop_requested()) return;

    if (ending.kind == Ending::kLost || ending.kind == Ending::kDrained) logged_causes.clear();
    const bool is_news = logged_causes.emplace(ending.cause.message()).second;
    LogEnding(address_, ending, is_news);
    if (ending.kind == Ending::kDuplicate) {
      options_.claims->AwaitRelease(ending.worker_id, kRetryDelayAfterDuplicate, stop);
    } else if (ending.kind == Ending::kRefused || ending.kind == Ending::kDenied) {
      Sleep(kRetryDelayAfterRefusal, stop);
    } else if (ending.kind != Ending::kUnreached || is_news) {
      if (options_.on_failure) options_.on_failure();
    }
    // Its connection may be one that a cut link has left open.
    if (ending.kind == Ending::kLost) stub = nullptr;
  }
}

}  // namespace baton
