#include "services/grpc/worker_service.h"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"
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
    *merged_.mutable_load() = report.load();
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

  v1::Report Take() { return std::exchange(*this, {}).merged_; }

  bool empty() const { return empty_; }
  size_t bytes() const { return bytes_; }

 private:
  v1::Report merged_;
  absl::flat_hash_map<uint64_t, v1::SequenceOutput*> open_outputs_;
  size_t bytes_ = 0;
  bool empty_ = true;
};

// One router's stream. However it ends, its read fails; the call is finished once the write under
// way has ended too.
class RouterStream final : public AttachReactor {
 public:
  RouterStream(grpc::CallbackServerContext& context, Engine& engine, size_t max_unread_bytes)
      : context_(context), max_unread_bytes_(max_unread_bytes) {
    *outgoing_.mutable_hello() = engine.hello();
    session_ = engine.OpenSession([this](v1::Report report) { Send(std::move(report)); });
    StartWrite(&outgoing_);
    StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      session_->Post(std::exchange(incoming_, {}));
      StartRead(&incoming_);
      return;
    }
    session_.reset();  // Cancels the sequences. Send is not called after this.
    std::unique_lock lock(mutex_);
    reading_ = false;
    if (writing_) return;
    lock.unlock();
    Finish(grpc::Status::OK);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) context_.TryCancel();
    std::unique_lock lock(mutex_);
    broken_ = broken_ || !ok;
    if (reading_ && !broken_ && !backlog_.empty()) {
      *outgoing_.mutable_report() = backlog_.Take();
      lock.unlock();
      StartWrite(&outgoing_);
      return;
    }
    writing_ = false;
    if (reading_) return;
    lock.unlock();
    Finish(grpc::Status::OK);
  }

  void OnDone() override { delete this; }

 private:
  // On the engine's thread.
  void Send(v1::Report report) {
    std::unique_lock lock(mutex_);
    if (broken_) return;
    if (!writing_) {
      writing_ = true;
      lock.unlock();
      *outgoing_.mutable_report() = std::move(report);
      StartWrite(&outgoing_);
      return;
    }
    backlog_.Add(std::move(report));
    if (backlog_.bytes() <= max_unread_bytes_) return;
    broken_ = true;
    lock.unlock();
    LOG(WARNING) << "Dropping the router at " << context_.peer() << ", which has stopped reading";
    // A status would only queue up behind the write that is stuck.
    context_.TryCancel();
  }

  grpc::CallbackServerContext& context_;
  const size_t max_unread_bytes_;
  std::unique_ptr<EngineSession> session_;
  v1::RouterMessage incoming_;
  v1::WorkerMessage outgoing_;  // Belongs to whoever set writing_.

  std::mutex mutex_;
  Backlog backlog_;
  bool reading_ = true;
  bool writing_ = true;  // Hello goes first.
  bool broken_ = false;
};

class RefusedStream final : public AttachReactor {
 public:
  RefusedStream() { Finish({grpc::StatusCode::UNAVAILABLE, "the worker is loading its model"}); }

  void OnDone() override { delete this; }
};

class WorkerService final : public v1::Worker::CallbackService {
 public:
  WorkerService(std::function<Engine*()> engine, size_t max_unread_bytes)
      : engine_(std::move(engine)), max_unread_bytes_(max_unread_bytes) {}

  AttachReactor* Attach(grpc::CallbackServerContext* context) override {
    Engine* engine = engine_();
    if (engine == nullptr) return new RefusedStream;
    return new RouterStream(*context, *engine, max_unread_bytes_);
  }

 private:
  const std::function<Engine*()> engine_;
  const size_t max_unread_bytes_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeWorkerService(std::function<Engine*()> engine,
                                                 size_t max_unread_bytes) {
  return std::make_shared<WorkerService>(std::move(engine), max_unread_bytes);
}

}  // namespace baton
