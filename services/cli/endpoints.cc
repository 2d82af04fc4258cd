#include "services/cli/endpoints.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "services/grpc/address.h"
#include "services/metrics/exposition.h"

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

}  // namespace

std::string FormatAnnouncement(std::string_view subject, const Addresses& addresses) {
  return absl::StrCat(subject, kHttpMarker, addresses.http, kGrpcMarker, addresses.grpc, ")\n");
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

HttpResponse MetricsResponse(std::string text) {
  return {.content_type = kMetricsContentType, .body = std::move(text)};
}

absl::StatusOr<std::unique_ptr<Endpoints>> Endpoints::Start(
    const ListenOptions& options, std::vector<HttpRoute> routes,
    std::vector<std::shared_ptr<grpc::Service>> services) {
  std::unique_ptr<Endpoints> self(new Endpoints);
  routes.push_back(
      {"GET", "/health", [](const HttpRequest&) { return TextResponse(200, "ok\n"); }});
  routes.push_back({"GET", "/ready", [&ready = self->ready_](const HttpRequest&) {
                      return ready ? TextResponse(200, "ready\n")
                                   : TextResponse(503, "not ready\n");
                    }});

  auto http = HttpServer::Start({.host = options.host, .port = options.port}, std::move(routes));
  if (!http.ok()) return WithAdvice(http.status(), "--port");
  self->http_ = *std::move(http);

  auto grpc =
      GrpcServer::Start({.host = options.host, .port = options.grpc_port}, std::move(services));
  if (!grpc.ok()) return WithAdvice(grpc.status(), "--grpc-port");
  self->grpc_ = *std::move(grpc);

  self->addresses_ = {.http = JoinHostPort(options.host, self->http_->port()),
                      .grpc = JoinHostPort(options.host, self->grpc_->port())};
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
