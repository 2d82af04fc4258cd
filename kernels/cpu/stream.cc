#include "kernels/cpu/stream.h"

#include <pthread.h>

#include <utility>

#include "absl/log/check.h"

namespace baton::cpu {
namespace {

class StreamGraph final : public Graph {
 public:
  StreamGraph(Stream& stream, std::vector<Stream::Op> ops)
      : stream_(stream), ops_(std::make_shared<std::vector<Stream::Op>>(std::move(ops))) {}

  void Launch() override {
    stream_.Enqueue([ops = ops_] {
      for (const Stream::Op& op : *ops) op();
    });
  }

 private:
  Stream& stream_;
  std::shared_ptr<const std::vector<Stream::Op>> ops_;
};

}  // namespace

class Stream::StreamEvent final : public Event {
 public:
  explicit StreamEvent(Stream& stream) : stream_(stream) {}

  void Record() override { marker_ = stream_.Mark(); }
  void Wait() override { stream_.AwaitMarker(marker_); }

 private:
  Stream& stream_;
  uint64_t marker_ = 0;
};

Stream::Stream(Mode mode) {
  if (mode == Mode::kOwnThread) thread_ = std::jthread([this] { Run(); });
}

Stream::~Stream() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  work_arrived_.notify_one();
}

void Stream::Enqueue(Op op) {
  if (captured_ != nullptr) {
    captured_->push_back(std::move(op));
    return;
  }
  if (!thread_.joinable()) return op();
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(op));
  }
  work_arrived_.notify_one();
}

std::unique_ptr<Event> Stream::CreateEvent() { return std::make_unique<StreamEvent>(*this); }

void Stream::Synchronize() { AwaitMarker(Mark()); }

std::unique_ptr<Graph> Stream::Capture(absl::FunctionRef<void()> enqueue) {
  CHECK(captured_ == nullptr) << "captures do not nest";
  std::vector<Op> ops;
  captured_ = &ops;
  enqueue();
  captured_ = nullptr;
  return std::make_unique<StreamGraph>(*this, std::move(ops));
}

uint64_t Stream::Mark() {
  CHECK(captured_ == nullptr) << "a graph cannot hold an event or a wait";
  Enqueue([this, marker = ++last_marker_] {
    {
      const std::lock_guard lock(mutex_);
      passed_marker_ = marker;
    }
    marker_passed_.notify_all();
  });
  return last_marker_;
}

void Stream::AwaitMarker(uint64_t marker) {
  std::unique_lock lock(mutex_);
  marker_passed_.wait(lock, [&] { return passed_marker_ >= marker; });
}

void Stream::Run() {
  pthread_setname_np(pthread_self(), "cpu-stream");
  std::vector<Op> ops;
  while (true) {
    {
      std::unique_lock lock(mutex_);
      work_arrived_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
      if (queue_.empty()) return;
      ops.swap(queue_);
    }
    for (const Op& op : ops) op();
    ops.clear();
  }
}

}  // namespace baton::cpu
