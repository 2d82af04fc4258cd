// Backend's host calls, served by a thread that polls a mailbox.
//
// With experts on the CPU, a step makes a call in every layer. cudaLaunchHostFunc wakes a sleeping
// thread for each, which in a virtual machine can take as long as the experts do. This thread spins
// while the stream holds any call, and sleeps otherwise.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "absl/functional/function_ref.h"
#include "kernels/backend.h"
#include "kernels/cuda/mailbox.h"

namespace baton::cuda {

// For the back end's thread. The stream must be empty when it is destroyed.
class HostCaller {
 public:
  // `mailbox` is pinned memory for a Mailbox.
  explicit HostCaller(Buffer mailbox);
  ~HostCaller();

  void Start(const Stream& stream, const HostCall& call);
  void Finish(const Stream& stream, const HostCopy& result);
  // CaptureGraph, for ops that may make calls. The graph may be launched only while this lives.
  std::unique_ptr<Graph> Capture(const Stream& stream, absl::FunctionRef<void()> enqueue);

 private:
  class CallingGraph;

  static constexpr int32_t kStopping = -1;

  // Before the calls are enqueued, since a debugger makes every launch wait for its kernel.
  void Expect(int num_calls);
  void Serve();

  const Buffer memory_;
  Mailbox* const mailbox_;
  int* num_captured_ = nullptr;  // Counts the calls during Capture.
  std::atomic<int32_t> num_expected_ = 0;
  std::jthread thread_;  // Started by the first call.
};

}  // namespace baton::cuda
