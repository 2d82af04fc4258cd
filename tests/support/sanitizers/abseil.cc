// Abseil comes prebuilt, so ThreadSanitizer cannot see its locks and reference counts, and would
// report all that they guard. Tests that run under it link these slow versions, which it can see.
#include <chrono>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

namespace absl {
ABSL_NAMESPACE_BEGIN
namespace {

void Pause() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

}  // namespace

void status_internal::StatusRep::Unref() const {
  if (ref_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
}

void Mutex::Dtor() { ABSL_TSAN_MUTEX_DESTROY(this, __tsan_mutex_not_static); }

void Mutex::lock() {
  while (mu_.exchange(1, std::memory_order_acquire) != 0) Pause();
}

void Mutex::unlock() { mu_.store(0, std::memory_order_release); }

bool Mutex::AwaitCommon(const Condition& cond, synchronization_internal::KernelTimeout t) {
  while (!cond.Eval()) {
    if (t.has_timeout() && t.ToChronoDuration().count() == 0) return false;
    unlock();
    Pause();
    lock();
  }
  return true;
}

bool Mutex::LockWhenCommon(const Condition& cond, synchronization_internal::KernelTimeout t,
                           bool /*write*/) {
  lock();
  return AwaitCommon(cond, t);
}

void Notification::Notify() { notified_yet_.store(true, std::memory_order_release); }

void Notification::WaitForNotification() const {
  while (!HasBeenNotified()) Pause();
}

bool Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  const auto deadline = std::chrono::steady_clock::now() + ToChronoNanoseconds(timeout);
  while (!HasBeenNotified() && std::chrono::steady_clock::now() < deadline) Pause();
  return HasBeenNotified();
}

ABSL_NAMESPACE_END
}  // namespace absl
