#include "services/log/stderr_writer.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/log/log.h"

namespace baton {
namespace {

// About 15,000 requests.
constexpr size_t kMaxBacklogBytes = size_t{4} << 20;

// Returns the bytes that it is done with, which after an error are all. The descriptor is shared
// with other processes, so it cannot be made non-blocking; but a pipe that polls as writable takes
// PIPE_BUF bytes at once.
size_t WriteSome(std::string_view text, bool wait) {
  size_t done = 0;
  while (done < text.size()) {
    pollfd polled{.fd = STDERR_FILENO, .events = POLLOUT};
    if (TEMP_FAILURE_RETRY(poll(&polled, 1, wait ? -1 : 0)) == 0) return done;
    const std::string_view part = text.substr(done, PIPE_BUF);
    const ssize_t size = write(STDERR_FILENO, part.data(), part.size());
    if (size < 0 && errno != EINTR && errno != EAGAIN) return text.size();
    done += std::max<ssize_t>(size, 0);
  }
  return done;
}

}  // namespace

StderrWriter& StderrWriter::Get() {
  static auto* const writer = new StderrWriter;
  return *writer;
}

void StderrWriter::Write(std::string line) {
  const std::lock_guard lock(mutex_);
  if (backlog_.empty()) {
    line.erase(0, WriteSome(line, /*wait=*/false));
    if (line.empty()) return;
    std::thread([this] { WriteBacklog(); }).detach();
  } else if (backlog_bytes_ > kMaxBacklogBytes) {
    ++num_dropped_;
    return;
  }
  backlog_bytes_ += line.size();
  backlog_.push_back(std::move(line));
}

void StderrWriter::Flush(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  caught_up_.wait_for(lock, patience, [this] { return backlog_.empty(); });
}

void StderrWriter::WriteBacklog() {
  std::unique_lock lock(mutex_);
  while (!backlog_.empty()) {
    const std::string_view line = backlog_.front();
    lock.unlock();
    WriteSome(line, /*wait=*/true);
    lock.lock();
    backlog_bytes_ -= line.size();
    backlog_.pop_front();
  }
  caught_up_.notify_all();
  const int64_t num_dropped = std::exchange(num_dropped_, 0);
  lock.unlock();
  LOG_IF(WARNING, num_dropped > 0)
      << "Dropped " << num_dropped << " log lines while nothing read standard error";
}

}  // namespace baton
