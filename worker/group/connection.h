// A stream socket that carries whole messages, each after its length (4 bytes, little-endian).
//
// No call waits, unless it takes a deadline. One thread may send while another receives.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"

namespace baton {

using Deadline = std::chrono::steady_clock::time_point;

// What poll takes to sleep until `deadline`.
int MillisecondsUntil(Deadline deadline);

// Owns a file descriptor.
class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  static absl::StatusOr<std::pair<Socket, Socket>> Pair();

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

class Connection {
 public:
  explicit Connection(Socket socket) : socket_(std::move(socket)) {}

  int descriptor() const { return socket_.descriptor(); }
  // Between two messages, nothing of the next has been read.
  Socket Release() && { return std::move(socket_); }

  // What the socket does not take at once waits for Flush. A failure shows in Receive.
  void Send(std::string_view message);
  void Flush();
  bool has_unsent() const { return !unsent_.empty(); }

  // The next message, if all of it has come. Fails once the peer has gone, or announces more than
  // `max_bytes`.
  absl::StatusOr<std::optional<std::string>> Receive(size_t max_bytes);
  // The same, but flushes and waits for it.
  absl::StatusOr<std::string> Await(size_t max_bytes, Deadline deadline);

 private:
  Socket socket_;
  std::string unsent_;
  // The length or the message that is being read, and how much of it has been.
  std::string partial_;
  size_t num_read_ = 0;
  bool has_length_ = false;
};

}  // namespace baton
