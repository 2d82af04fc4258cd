#include "services/grpc/worker_service.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "baton/v1/worker.grpc.pb.h"
#include "grpcpp/grpcpp.h"
#include "worker/engine/engine.h"

namespace baton {
namespace {

using AttachReactor = grpc::ServerBidiReactor<v1::RouterMessage, v1::WorkerMessage>;

// Reports that wait for the socket, merged into one with one output per sequence.
class Backlog {
 public:
  void Add(v1::Report report) {
    empty_ = false;
    if (report.has_load()) *merged_.mutable_load() = report.load();
    if (report.draining()) merged_.set_draining(true);
    if (!report.transport().empty()) merged_.set_transport(report.transport());
    if (report.has_adapters()) merged_.mutable_adapters()->Swap(report.mutable_adapters());
    merged_.mutable_adapter_results()->MergeFrom(report.adapter_results());
    for (v1::CacheEvent& event : *report.mutable_cache_events()) {
      bytes_ += event.ByteSizeLong();
      merged_.add_cache_events()->Swap(&event);
    }
    for (v1::FetchResult& result : *report.mutable_fetch_results()) {
      bytes_ += result.ByteSizeLong();
      merged_.add_fetch_results()->Swap(&result);
    }
    for (v1::SequenceOutput& output : *report.mutable_outputs()) {
      bytes_ += output.ByteSizeLong();
      v1::SequenceOutput*& open = open_outputs_[output.sequence_id()];
      if (open == nullptr || output.has_admission()) open = merged_.add_outputs();
      open->MergeFrom(output);
      // The router may use an id again once its sequence has ended.
      if (output.finish_reason() != v1::FINISH_REASON_UNSPECIFIED || output.has_error()) {
        open = nullptr;
      }
    }
  }

  // Lets what it holds now be of any size.
  void Exempt() { bytes_ = 0; }

  v1::Report Take() { return std::exchange(*this, {}).merged_; }

  bool empty() const { return empty_; }
  size_t bytes() const { return bytes_; }

 private:
  v1::Report merged_;
  absl::flat_hash_map<uint64_t, v1::SequenceOutput*> open_outputs_;
  size_t bytes_ = 0;
  bool empty_ = true;
};

class RouterStream;

struct OpenStreams {
  std::mutex mutex;
  absl::flat_hash_set<RouterStream*> streams;
};

// One router's stream. It is finished when no write is under way, and either its read has failed
// or it was closed and has nothing left to write.
class RouterStream final : public AttachReactor {
 public:
  // The caller adds it to `open`, which it leaves as it ends.
  RouterStream(grpc::CallbackServerContext& context, Engine& engine,
               const WorkerServiceOptions& options, OpenStreams& open)
      : context_(context), engine_(engine), options_(options), open_(open) {
    *outgoing_.mutable_hello() = engine.hello();
    session_ = engine.OpenSession([this](v1::Report report) { Send(std::move(report)); });
    StartWrite(&outgoing_);
    StartRead(&incoming_);
  }

  void Close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    Advance(std::move(lock));
  }

  void OnReadDone(bool ok) override {
    const bool ping = ok && incoming_.ping();
    incoming_.clear_ping();
    if (!ok) {
      session_.reset();  // Cancels the sequences. Send is not called after this.
    } else if (incoming_.ByteSizeLong() > 0) {
      session_->Post(std::exchange(incoming_, {}));
    }
    const bool answer = ping && engine_.step_age() < options_.stuck_after;

    std::unique_lock lock(mutex_);
    reading_ = ok;
    pong_due_ = pong_due_ || answer;
    if (ok && !finished_) StartRead(&incoming_);
    Advance(std::move(lock));
  }

  void OnWriteDone(bool ok) override {
    if (!ok) context_.TryCancel();
    std::unique_lock lock(mutex_);
    broken_ = broken_ || !ok;
    writing_ = false;
    Advance(std::move(lock));
  }

  void OnDone() override {
    session_.reset();
    {
      const std::lock_guard lock(open_.mutex);
      open_.streams.erase(this);
    }
    delete this;
  }

 private:
  // On the engine's thread.
  void Send(v1::Report report) {
    std::unique_lock lock(mutex_);
    if (broken_ || closed_) return;
    backlog_.Add(std::move(report));
    // It lists the whole cache, which may take tens of megabytes.
    if (std::exchange(awaits_first_report_, false)) backlog_.Exempt();
    if (!writing_ || backlog_.bytes() <= options_.max_unread_bytes) return Advance(std::move(lock));
    broken_ = true;
    lock.unlock();
    LOG(WARNING) << "Dropping the router at " << context_.peer() << ", which has stopped reading";
    // A status would only queue up behind the write that is stuck.
    context_.TryCancel();
  }

  // Starts the next write, or finishes the call, if either is due.
  void Advance(std::unique_lock<std::mutex> lock) {
    if (writing_ || finished_) return;
    writing_ = reading_ && !broken_ && (pong_due_ || !backlog_.empty());
    if (writing_) {
      if (std::exchange(pong_due_, false)) {
        outgoing_.mutable_pong();
      } else {
        *outgoing_.mutable_report() = backlog_.Take();
      }
      lock.unlock();
      StartWrite(&outgoing_);
    } else if (!reading_ || closed_) {
      finished_ = true;
      lock.unlock();
      Finish(grpc::Status::OK);
    }
  }

  grpc::CallbackServerContext& context_;
  const Engine& engine_;
  const WorkerServiceOptions options_;
  OpenStreams& open_;
  std::unique_ptr<EngineSession> session_;
  v1::RouterMessage incoming_;
  v1::WorkerMessage outgoing_;  // Belongs to whoever set writing_.

  std::mutex mutex_;
  Backlog backlog_;
  bool awaits_first_report_ = true;
  bool pong_due_ = false;
  bool reading_ = true;
  bool writing_ = true;  // Hello goes first.
  bool broken_ = false;
  bool closed_ = false;
  bool finished_ = false;
};

class RefusedStream final : public AttachReactor {
 public:
  explicit RefusedStream(const char* why) { Finish({grpc::StatusCode::UNAVAILABLE, why}); }

  void OnDone() override { delete this; }
};

}  // namespace

class WorkerService::Impl final : public v1::Worker::CallbackService {
 public:
  explicit Impl(WorkerServiceOptions options) : options_(options) {}

  AttachReactor* Attach(grpc::CallbackServerContext* context) override {
    const std::lock_guard lock(open_.mutex);
    if (closed_) return new RefusedStream("the worker is stopping");
    if (engine_ == nullptr) return new RefusedStream("the worker is loading its model");
    return *open_.streams.insert(new RouterStream(*context, *engine_, options_, open_)).first;
  }

  void Open(Engine& engine) {
    const std::lock_guard lock(open_.mutex);
    engine_ = &engine;
  }

  void Close() {
    const std::lock_guard lock(open_.mutex);
    closed_ = true;
    for (RouterStream* stream : open_.streams) stream->Close();
  }

  int num_routers() {
    const std::lock_guard lock(open_.mutex);
    return static_cast<int>(open_.streams.size());
  }

 private:
  const WorkerServiceOptions options_;
  // Its mutex also guards the members below.
  OpenStreams open_;
  Engine* engine_ = nullptr;
  bool closed_ = false;
};

WorkerService::WorkerService(WorkerServiceOptions options)
    : impl_(std::make_shared<Impl>(options)) {}

std::shared_ptr<grpc::Service> WorkerService::grpc_service() const { return impl_; }

void WorkerService::Open(Engine& engine) { impl_->Open(engine); }

void WorkerService::Close() { impl_->Close(); }

int WorkerService::num_routers() const { return impl_->num_routers(); }

}  // namespace baton
