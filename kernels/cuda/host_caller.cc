#include "kernels/cuda/host_caller.h"

#include <pthread.h>

#include <utility>

#include "kernels/cuda/stream_objects.h"

namespace baton::cuda {

class HostCaller::CallingGraph final : public Graph {
 public:
  CallingGraph(HostCaller& caller, int num_calls, std::unique_ptr<Graph> graph)
      : caller_(caller), num_calls_(num_calls), graph_(std::move(graph)) {}

  void Launch() override {
    caller_.Expect(num_calls_);
    graph_->Launch();
  }

 private:
  HostCaller& caller_;
  const int num_calls_;
  const std::unique_ptr<Graph> graph_;
};

HostCaller::HostCaller(Buffer mailbox)
    : memory_(std::move(mailbox)),
      mailbox_(std::construct_at(static_cast<Mailbox*>(memory_.get()))) {}

HostCaller::~HostCaller() {
  num_expected_ = kStopping;
  num_expected_.notify_one();
}

void HostCaller::Start(const Stream& stream, const HostCall& call) {
  if (num_captured_ != nullptr) {
    ++*num_captured_;
  } else {
    Expect(1);
  }
  LaunchPostCall(stream, call, mailbox_);
}

void HostCaller::Finish(const Stream& stream, const HostCopy& result) {
  LaunchAwaitCall(stream, result, mailbox_);
}

std::unique_ptr<Graph> HostCaller::Capture(const Stream& stream,
                                           absl::FunctionRef<void()> enqueue) {
  int num_calls = 0;
  num_captured_ = &num_calls;
  std::unique_ptr<Graph> graph = CaptureGraph(stream, enqueue);
  num_captured_ = nullptr;
  if (num_calls == 0) return graph;
  return std::make_unique<CallingGraph>(*this, num_calls, std::move(graph));
}

void HostCaller::Expect(int num_calls) {
  if (!thread_.joinable()) thread_ = std::jthread([this] { Serve(); });
  num_expected_ += num_calls;
  num_expected_.notify_one();
}

void HostCaller::Serve() {
  pthread_setname_np(pthread_self(), "host-calls");
  const std::atomic_ref is_pending(mailbox_->is_pending);
  while (true) {
    num_expected_.wait(0);
    if (num_expected_ == kStopping) return;
    while (is_pending.load(std::memory_order_acquire) == 0) std::this_thread::yield();
    mailbox_->function(mailbox_->argument);
    --num_expected_;
    is_pending.store(0, std::memory_order_release);
  }
}

}  // namespace baton::cuda
