// Network addresses as operators write them, and their lookup. Safe from any thread.
#pragma once

#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace baton {

struct WorkerTarget {
  // A name, or an IP address without brackets.
  std::string host;
  int port = 0;
  // Whether each of the host's addresses is a worker. Otherwise the host is one worker.
  bool is_dns = false;

  bool operator==(const WorkerTarget&) const = default;
};

// Reads HOST:PORT or dns:///NAME:PORT. An IPv6 address is written in brackets.
absl::StatusOr<WorkerTarget> ParseWorkerTarget(std::string_view text);

// HOST:PORT, with brackets around an IPv6 address.
std::string JoinHostPort(std::string_view host, int port);

// The IPv4 and IPv6 addresses of `name`, from the system's resolver. Waits for the answer, or until
// a stop is requested.
absl::StatusOr<std::vector<std::string>> LookUpHost(const std::string& name,
                                                    const std::stop_token& stop);

// Whether only this machine can reach a server that listens on `host`.
bool IsLoopback(const std::string& host);

}  // namespace baton
