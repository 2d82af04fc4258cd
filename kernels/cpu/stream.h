// An in-order queue of work with a thread of its own: the CPU's counterpart of a GPU stream, which
// lets the engine plan one step while another runs. One thread at a time may call it.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/backend.h"

namespace baton::cpu {

class Stream {
 public:
  using Op = std::function<void()>;

  enum class Mode : uint8_t {
    kOwnThread,
    kSynchronous,  // Enqueue runs the op itself.
  };

  explicit Stream(Mode mode);
  // Finishes what has been enqueued.
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void Enqueue(Op op);

  // These behave as backend.h says.
  std::unique_ptr<Event> CreateEvent();
  void Synchronize();
  std::unique_ptr<Graph> Capture(absl::FunctionRef<void()> enqueue);

 private:
  class StreamEvent;

  // Enqueues a marker and returns its number; the first is 1.
  uint64_t Mark();
  void AwaitMarker(uint64_t marker);
  void Run();

  // The caller's alone.
  std::vector<Op>* captured_ = nullptr;  // Where ops go instead, during Capture.
  uint64_t last_marker_ = 0;

  std::mutex mutex_;  // Guards the three fields after the conditions.
  std::condition_variable work_arrived_;
  std::condition_variable marker_passed_;
  std::vector<Op> queue_;
  uint64_t passed_marker_ = 0;
  bool stopping_ = false;

  std::jthread thread_;
};

}  // namespace baton::cpu
