#include "services/cli/endpoints.h"

#include <cerrno>
#include <cstddef>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "services/grpc/address.h"
#include "services/log/log_output.h"
#include "services/metrics/exposition.h"
#include "services/security/tls_credentials.h"

namespace baton {
namespace {

constexpr std::string_view kHttpMarker = " at http://";
constexpr std::string_view kGrpcMarker = " (gRPC ";

HttpResponse TextResponse(int status, std::string body) {
  return {.status = status, .content_type = "text/plain; charset=utf-8", .body = std::move(body)};
}

absl::Status WithAdvice(const absl::Status& status, std::string_view flag) {
  return {status.code(), absl::StrCat(status.message(), ". Choose another ", flag,
                                      " (0 picks a free one) or --host.")};
}

// Null if TLS is off.
absl::StatusOr<std::shared_ptr<TlsCredentials>> LoadServerTls(const TlsOptions& options) {
  if (!options.is_set()) return nullptr;
  if (options.certfile.empty() && options.keyfile.empty()) {
    return absl::InvalidArgumentError("--ssl-ca-certs needs --ssl-certfile");
  }
  return TlsCredentials::Load(options);
}

}  // namespace

std::string FormatAnnouncement(std::string_view subject, const Addresses& addresses) {
  return absl::StrCat(subject, " at ", addresses.url(), kGrpcMarker, addresses.grpc, ")\n");
}

std::optional<Addresses> ParseAnnouncement(std::string_view line) {
  // From the right, because the subject holds a model's name, which may be anything.
  const size_t start = line.rfind(kHttpMarker);
  if (start == std::string_view::npos || !absl::ConsumeSuffix(&line, ")")) return std::nullopt;
  const std::vector<std::string> parts =
      absl::StrSplit(line.substr(start + kHttpMarker.size()), kGrpcMarker);
  if (parts.size() != 2) return std::nullopt;
  return Addresses{.http = parts[0], .grpc = parts[1]};
}

void PrintFirstSteps(const Addresses& addresses) {
  if (CurrentLogFormat() == LogFormat::kJson) return;
  const std::string target = addresses.grpc == kDefaultTarget ? "" : " --target " + addresses.grpc;
  std::cerr << absl::StrCat("Try it in another terminal:  ", program_invocation_name, " chat",
                            target, addresses.is_https ? " --tls" : "",
                            "\nOr in a browser:  ", addresses.url(),
                            "\nOpenAI clients take the base URL ", addresses.url(), "/v1\n");
}

HttpResponse MetricsResponse(std::string text) {
  return {.content_type = kMetricsContentType, .body = std::move(text)};
}

absl::StatusOr<std::unique_ptr<Endpoints>> Endpoints::Start(
    const ListenOptions& options, std::vector<HttpRoute> routes,
    std::vector<std::shared_ptr<grpc::Service>> services, RefusalListener on_refusal) {
  const ServerSecurity& security = options.security;
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Gate> gate,
                        Gate::Load(security, std::move(on_refusal)));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<TlsCredentials> tls, LoadServerTls(security.tls));

  std::unique_ptr<Endpoints> self(new Endpoints);
  routes.push_back(
      {"GET", "/health", [](const HttpRequest&) { return TextResponse(200, "ok\n"); }});
  routes.push_back({"GET", "/ready", [&ready = self->ready_](const HttpRequest&) {
                      return ready ? TextResponse(200, "ready\n")
                                   : TextResponse(503, "not ready\n");
                    }});

  const std::shared_ptr<TlsCredentials> http_tls = security.tls_covers_http ? tls : nullptr;
  auto http =
      HttpServer::Start({.host = options.host, .port = options.port, .tls = http_tls, .gate = gate},
                        std::move(routes));
  if (!http.ok()) return WithAdvice(http.status(), "--port");
  self->http_ = *std::move(http);

  auto grpc =
      GrpcServer::Start({.host = options.host, .port = options.grpc_port, .tls = tls, .gate = gate},
                        std::move(services));
  if (!grpc.ok()) return WithAdvice(grpc.status(), "--grpc-port");
  self->grpc_ = *std::move(grpc);

  self->addresses_ = {.http = JoinHostPort(options.host, self->http_->port()),
                      .grpc = JoinHostPort(options.host, self->grpc_->port()),
                      .is_https = http_tls != nullptr};
  self->gate_ = gate;
  LOG_IF(WARNING, gate->is_open() && !IsLoopback(options.host))
      << "Listening on " << options.host << " with no " << security.key.flag
      << ": anyone who can reach this host can use the model"
      << (security.admin_key.is_set() ? "" : " and drain workers");
  return self;
}

void Endpoints::SetReady(bool ready) {
  grpc_->SetServing(ready);
  ready_ = ready;
}

void Endpoints::Shutdown(absl::Duration grace) {
  http_->Shutdown(grace);
  grpc_->Shutdown(absl::ToChronoMilliseconds(grace));
}

}  // namespace baton
