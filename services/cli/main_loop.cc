#include "services/cli/main_loop.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <span>
#include <vector>

#include "absl/debugging/failure_signal_handler.h"
#include "absl/log/check.h"
#include "absl/time/clock.h"

namespace baton {
namespace {

// Signals this close together are one request: `timeout` signals a process and then its group.
constexpr int64_t kSignalEchoNanoseconds = 100'000'000;

// A signal handler can reach nothing but globals.
std::atomic<int> wake_descriptor = -1;
std::atomic<bool> deferring = false;
std::atomic<bool> stop_now = false;
std::atomic<int64_t> first_sigterm_nanoseconds = 0;

// Unlike the clocks of the libraries, safe in a signal handler.
int64_t MonotonicNanoseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

void OnStopSignal(int signal) {
  if (!deferring || (signal == SIGINT && stop_now.exchange(true))) _exit(0);
  if (signal == SIGTERM) {
    const int64_t now = MonotonicNanoseconds();
    int64_t first = 0;
    const bool is_first = first_sigterm_nanoseconds.compare_exchange_strong(first, now);
    if (!is_first && now - first > kSignalEchoNanoseconds) stop_now = true;
  }
  const int saved_errno = errno;
  eventfd_write(wake_descriptor, 1);
  errno = saved_errno;
}

}  // namespace

MainLoop::MainLoop() {
  const int descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  PCHECK(descriptor >= 0);
  CHECK_EQ(wake_descriptor.exchange(descriptor), -1);

  absl::InstallFailureSignalHandler({});
  std::signal(SIGINT, OnStopSignal);
  std::signal(SIGTERM, OnStopSignal);
  std::signal(SIGPIPE, SIG_IGN);
  // If it was inherited as ignored, children would be reaped before their status could be read.
  std::signal(SIGCHLD, SIG_DFL);
}

MainLoop::~MainLoop() { close(wake_descriptor.exchange(-1)); }

void MainLoop::DeferStopSignals() { deferring = true; }

StopRequest MainLoop::stop_request() const {
  if (stop_now) return StopRequest::kNow;
  return first_sigterm_nanoseconds != 0 ? StopRequest::kDrain : StopRequest::kNone;
}

void MainLoop::Wake() const { eventfd_write(wake_descriptor, 1); }

void MainLoop::Sleep(std::span<const int> descriptors, absl::Time deadline) const {
  std::vector<int> all(descriptors.begin(), descriptors.end());
  all.push_back(wake_descriptor);
  WaitUntilReadable(all, deadline);
  eventfd_t count = 0;
  eventfd_read(wake_descriptor, &count);
}

void WaitUntilReadable(std::span<const int> descriptors, absl::Time deadline) {
  std::vector<pollfd> polled;
  polled.reserve(descriptors.size());
  for (const int descriptor : descriptors) polled.push_back({.fd = descriptor, .events = POLLIN});
  const timespec timeout = absl::ToTimespec(std::max(deadline - absl::Now(), absl::ZeroDuration()));
  const bool forever = deadline == absl::InfiniteFuture();
  const int result = ppoll(polled.data(), polled.size(), forever ? nullptr : &timeout, nullptr);
  PCHECK(result >= 0 || errno == EINTR);
}

}  // namespace baton
