// Which web pages a browser may let call this server: cross-origin resource sharing. Immutable, so
// safe from any thread.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "services/security/options.h"

namespace baton {

using HeaderFields = std::vector<std::pair<std::string, std::string>>;

// What a browser tells of the page behind a request. Each is the value of a header, or empty.
struct WebCaller {
  std::string_view origin;
  std::string_view host;
  // Sec-Fetch-Site.
  std::string_view fetch_site;
};

class Cors {
 public:
  // Lets in only the server's own pages.
  Cors() = default;
  // INVALID_ARGUMENT names the flag at fault.
  static absl::StatusOr<Cors> Create(const CorsOptions& options);

  // PERMISSION_DENIED for a page of an origin that is neither allowed nor the server's own. Leaving
  // out the headers would only hide the reply: a browser sends a plain POST without asking first.
  absl::Status CheckOrigin(const WebCaller& caller) const;

  // For every response to a request with this Origin header, which may be empty.
  HeaderFields ResponseFields(std::string_view origin) const;

  // What the answer to a preflight has besides, given its Access-Control-Request-Method and
  // -Headers. PERMISSION_DENIED names what is not allowed.
  absl::StatusOr<HeaderFields> PreflightFields(const WebCaller& caller, std::string_view method,
                                               std::string_view headers) const;

 private:
  // All in lower case. "*" stands for any.
  std::vector<std::string> origins_;
  std::vector<std::string> methods_;
  std::vector<std::string> headers_;
  bool allow_credentials_ = false;
};

}  // namespace baton
