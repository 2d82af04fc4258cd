#include "worker/engine/step_watch.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "absl/time/time.h"

namespace baton {
namespace {

constexpr int kChecksPerTimeout = 8;
constexpr std::chrono::nanoseconds kLongestPeriod = std::chrono::milliseconds(250);
// The most that one interval between checks counts for.
constexpr int kMaxPeriodsPerCheck = 2;

}  // namespace

StepWaiter::StepWaiter(absl::AnyInvocable<void()> on_done)
    : on_done_(std::move(on_done)), thread_([this] { Run(); }) {}

StepWaiter::~StepWaiter() {
  {
    const absl::MutexLock lock(mutex_);
    closed_ = true;
  }
  thread_.join();
}

void StepWaiter::Await(Event& event) {
  const absl::MutexLock lock(mutex_);
  event_ = &event;
}

void StepWaiter::Run() {
  pthread_setname_np(pthread_self(), "baton-waiter");
  while (true) {
    Event* event = nullptr;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(this, &StepWaiter::HasWork));
      if (closed_) return;
      event = std::exchange(event_, nullptr);
    }
    event->Wait();
    on_done_();
  }
}

Watchdog::Watchdog(std::chrono::nanoseconds timeout, absl::AnyInvocable<void()> on_stuck)
    : timeout_(timeout),
      period_(std::min(timeout / kChecksPerTimeout, kLongestPeriod)),
      on_stuck_(std::move(on_stuck)),
      thread_([this] { Run(); }) {}

Watchdog::~Watchdog() {
  {
    const absl::MutexLock lock(mutex_);
    closed_ = true;
  }
  thread_.join();
}

void Watchdog::Arm() {
  const absl::MutexLock lock(mutex_);
  if (std::exchange(armed_, true)) return;
  counted_ = {};
  counted_at_ = Clock::now();
}

void Watchdog::Reset() {
  const absl::MutexLock lock(mutex_);
  counted_ = {};
  counted_at_ = Clock::now();
}

void Watchdog::Disarm() {
  const absl::MutexLock lock(mutex_);
  armed_ = false;
}

std::chrono::nanoseconds Watchdog::age() const {
  const absl::MutexLock lock(mutex_);
  return AgeAt(Clock::now());
}

std::chrono::nanoseconds Watchdog::AgeAt(Clock::time_point now) const {
  if (!armed_) return {};
  return counted_ + std::min(now - counted_at_, kMaxPeriodsPerCheck * period_);
}

void Watchdog::Run() {
  pthread_setname_np(pthread_self(), "baton-watchdog");
  for (bool stuck = false; !stuck;) {
    const absl::MutexLock lock(mutex_, absl::Condition(this, &Watchdog::HasWork));
    if (mutex_.AwaitWithTimeout(absl::Condition(&closed_), absl::FromChrono(period_))) return;
    const Clock::time_point now = Clock::now();
    counted_ = AgeAt(now);
    counted_at_ = now;
    stuck = counted_ >= timeout_;
  }
  on_stuck_();
}

}  // namespace baton
