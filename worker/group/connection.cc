#include "worker/group/connection.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <limits>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

using Length = uint32_t;
static_assert(std::endian::native == std::endian::little);

}  // namespace

int MillisecondsUntil(Deadline deadline) {
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  return static_cast<int>(std::clamp<int64_t>(left.count(), 0, std::numeric_limits<int>::max()));
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::StatusOr<std::pair<Socket, Socket>> Socket::Pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a pair of sockets");
  }
  return std::pair(Socket(ends[0]), Socket(ends[1]));
}

void Connection::Send(std::string_view message) {
  CHECK_LE(message.size(), std::numeric_limits<Length>::max());
  const auto length = static_cast<Length>(message.size());
  unsent_.append(reinterpret_cast<const char*>(&length), sizeof(length));
  unsent_.append(message);
  Flush();
}

void Connection::Flush() {
  if (unsent_.empty()) return;
  const ssize_t count =
      send(descriptor(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count >= 0) {
    unsent_.erase(0, count);
  } else if (errno != EAGAIN && errno != EINTR) {
    unsent_.clear();
    // What follows a gap must not be taken for a message. The peer's last words stay readable.
    shutdown(descriptor(), SHUT_WR);
  }
}

absl::StatusOr<std::optional<std::string>> Connection::Receive(size_t max_bytes) {
  if (!has_length_) partial_.resize(sizeof(Length));
  while (num_read_ < partial_.size()) {
    const ssize_t count =
        recv(descriptor(), &partial_[num_read_], partial_.size() - num_read_, MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    if (count <= 0) return absl::UnavailableError("the connection was closed");
    num_read_ += count;
    if (has_length_ || num_read_ < sizeof(Length)) continue;

    Length length = 0;
    std::memcpy(&length, partial_.data(), sizeof(length));
    if (length > max_bytes) {
      return absl::UnavailableError(absl::StrCat("a message claims to have ", length, " bytes"));
    }
    partial_.resize(length);
    num_read_ = 0;
    has_length_ = true;
  }
  num_read_ = 0;
  has_length_ = false;
  return std::exchange(partial_, {});
}

absl::StatusOr<std::string> Connection::Await(size_t max_bytes, Deadline deadline) {
  while (true) {
    Flush();
    ABSL_ASSIGN_OR_RETURN(std::optional<std::string> message, Receive(max_bytes));
    if (message) return *std::move(message);
    const int timeout = MillisecondsUntil(deadline);
    if (timeout == 0) return absl::UnavailableError("no answer came in time");
    pollfd polled = {.fd = descriptor(), .events = POLLIN};
    if (has_unsent()) polled.events |= POLLOUT;
    poll(&polled, 1, timeout);
  }
}

}  // namespace baton
