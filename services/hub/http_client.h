// The little HTTP that the hub needs, over libcurl. A client keeps its connections open between
// requests, and belongs to one thread.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "services/hub/hub.h"

namespace baton::hub {

struct Response {
  bool ok() const { return status == 200 || status == 206; }
  // `name` is in lower case. Empty if absent.
  std::string_view Header(const std::string& name) const;

  // Where it came from, after any redirects: "https://host/".
  std::string origin;
  bool is_from_endpoint = false;
  int status = 0;
  std::map<std::string, std::string> headers;
  // Unless it went to Request::on_body.
  std::string body;
};

struct Request {
  // Below the endpoint, escaped.
  std::string path;
  bool head = false;
  // Asks for the body from this byte on. The server may send all of it anyway, with status 200.
  int64_t offset = 0;
  // If set, sees each redirect and decides whether to follow it or to return it.
  std::function<bool(const Response&)> follow;
  // If set, takes the body of a successful response piece by piece. An error ends the request.
  std::function<absl::Status(const Response&, std::string_view piece)> on_body;
};

class HttpClient {
 public:
  // `options` must outlive the client.
  explicit HttpClient(const HubOptions& options);

  // Any status that the server sends is a response. UNAVAILABLE is worth another try.
  absl::StatusOr<Response> Send(const Request& request);

 private:
  absl::StatusOr<Response> SendOnce(const Request& request, const std::string& url);

  const HubOptions& options_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// Percent-encodes all that is not allowed in one segment of a path.
std::string EscapeSegment(std::string_view segment);

}  // namespace baton::hub
