#include "services/grpc/address.h"

#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace baton {
namespace {

constexpr int kMaxPort = 65535;

using HostsOrError = absl::StatusOr<std::vector<std::string>>;

HostsOrError GetAddresses(const std::string& name) {
  const addrinfo hints{.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, &hints, &first); error != 0) {
    return absl::UnavailableError(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<std::string> hosts;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> host{};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      hosts.emplace_back(host.data());
    }
  }
  return hosts;
}

}  // namespace

absl::StatusOr<WorkerTarget> ParseWorkerTarget(std::string_view text) {
  absl::Status malformed = absl::InvalidArgumentError(
      absl::StrCat("expected HOST:PORT or dns:///NAME:PORT, got '", text, "'"));
  WorkerTarget target;
  target.is_dns = absl::ConsumePrefix(&text, "dns:///");
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || !absl::SimpleAtoi(text.substr(colon + 1), &target.port) ||
      target.port < 1 || target.port > kMaxPort) {
    return malformed;
  }
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto is_allowed = [bracketed](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? "-_.:%" : "-_.", c);
  };
  if (host.empty() || !std::ranges::all_of(host, is_allowed)) return malformed;
  target.host = host;
  return target;
}

std::string JoinHostPort(std::string_view host, int port) {
  const bool is_bare_ipv6 = absl::StrContains(host, ':') && !host.starts_with('[');
  return is_bare_ipv6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

HostsOrError LookUpHost(const std::string& name, const std::stop_token& stop) {
  struct Lookup {
    std::mutex mutex;
    std::condition_variable_any answered;
    std::optional<HostsOrError> answer;
  };
  // getaddrinfo cannot be interrupted, and waits many seconds for a name server that is down.
  const auto lookup = std::make_shared<Lookup>();
  std::thread([lookup, name] {
    HostsOrError answer = GetAddresses(name);
    const std::lock_guard lock(lookup->mutex);
    lookup->answer = std::move(answer);
    lookup->answered.notify_one();
  }).detach();

  std::unique_lock lock(lookup->mutex);
  if (!lookup->answered.wait(lock, stop, [&] { return lookup->answer.has_value(); })) {
    return absl::CancelledError("the lookup was abandoned");
  }
  return *std::move(lookup->answer);
}

bool IsLoopback(const std::string& host) {
  const HostsOrError addresses = GetAddresses(host);
  return addresses.ok() && std::ranges::all_of(*addresses, [](std::string_view address) {
           return address == "::1" || absl::StripPrefix(address, "::ffff:").starts_with("127.");
         });
}

}  // namespace baton
