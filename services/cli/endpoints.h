// The two ports that every server process has, and the line by which it announces them. For the
// main thread, but for SetReady.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "services/cli/commands.h"
#include "services/grpc/server.h"
#include "services/http/server.h"
#include "services/security/gate.h"

namespace baton {

inline constexpr absl::Duration kShutdownGrace = absl::Seconds(1);

// Both are HOST:PORT.
struct Addresses {
  std::string http;
  std::string grpc;
  bool is_https = false;

  std::string url() const { return (is_https ? "https://" : "http://") + http; }
};

// "SUBJECT at URL (gRPC HOST:PORT)" and a newline. Scripts depend on this form.
std::string FormatAnnouncement(std::string_view subject, const Addresses& addresses);
// Of a worker, whose URL is never https.
std::optional<Addresses> ParseAnnouncement(std::string_view line);

// Tells a person how to reach a router, on standard error, unless that carries JSON.
void PrintFirstSteps(const Addresses& addresses);

HttpResponse MetricsResponse(std::string text);

class Endpoints {
 public:
  // Serves `routes`, /health and /ready over HTTP, and `services` over gRPC, behind the keys and
  // certificates of `options`. Starts unready.
  static absl::StatusOr<std::unique_ptr<Endpoints>> Start(
      const ListenOptions& options, std::vector<HttpRoute> routes,
      std::vector<std::shared_ptr<grpc::Service>> services, RefusalListener on_refusal = {});

  const Addresses& addresses() const { return addresses_; }
  const Gate& gate() const { return *gate_; }

  // Sets /ready and gRPC health together. From any one thread at a time.
  void SetReady(bool ready);
  // Gives responses that are complete `grace` to reach their clients, and closes both ports.
  void Shutdown(absl::Duration grace = kShutdownGrace);

 private:
  Endpoints() = default;

  std::atomic<bool> ready_ = false;
  Addresses addresses_;
  std::shared_ptr<const Gate> gate_;
  std::unique_ptr<HttpServer> http_;
  std::unique_ptr<GrpcServer> grpc_;
};

}  // namespace baton
