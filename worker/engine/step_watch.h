// The two threads that keep an eye on steps, so that the engine's own thread need not. Both sleep
// while the engine is idle. Any thread may call them.
#pragma once

#include <chrono>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "kernels/backend.h"

namespace baton {

inline std::chrono::nanoseconds FromSeconds(double seconds) {
  return std::chrono::round<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
}

// Waits for the device, which leaves the engine's thread free to serve hand-offs in mid-step.
class StepWaiter {
 public:
  // `on_done` runs on the waiter's thread.
  explicit StepWaiter(absl::AnyInvocable<void()> on_done);
  // Finishes the wait in progress.
  ~StepWaiter();

  // Calls on_done once the stream has passed `event`. Not again before that call.
  void Await(Event& event);

 private:
  void Run();
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || event_ != nullptr; }

  absl::AnyInvocable<void()> on_done_;
  absl::Mutex mutex_;
  Event* event_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

// Times the present step. It adds up short intervals and caps each, so that a process which was
// stopped, or starved of CPU, does not blame its step.
class Watchdog {
 public:
  // `on_stuck` runs on the watchdog's thread, once, when a step has taken `timeout`.
  Watchdog(std::chrono::nanoseconds timeout, absl::AnyInvocable<void()> on_stuck);
  ~Watchdog();

  // Starts the clock, unless it is running.
  void Arm();
  // Sets it back to zero: a step has ended, and the next begins.
  void Reset();
  void Disarm();
  // Zero while disarmed.
  std::chrono::nanoseconds age() const;

 private:
  using Clock = std::chrono::steady_clock;

  void Run();
  std::chrono::nanoseconds AgeAt(Clock::time_point now) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || armed_; }

  const std::chrono::nanoseconds timeout_;
  const std::chrono::nanoseconds period_;
  absl::AnyInvocable<void()> on_stuck_;

  mutable absl::Mutex mutex_;
  bool armed_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  // The step's age at the time `counted_at_`.
  std::chrono::nanoseconds counted_ ABSL_GUARDED_BY(mutex_) = {};
  Clock::time_point counted_at_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace baton
