// Finds the handler for a request line. Immutable, so safe from any thread.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "services/http/server.h"

namespace baton {

// The percent-decoded path of a request target, which may be a whole URL.
std::string PathOfTarget(std::string_view target);

class RouteTable {
 public:
  explicit RouteTable(std::vector<HttpRoute> routes) : routes_(std::move(routes)) {}

  // The reply of the first route that matches; otherwise 404 with a list of the routes, or 405 if
  // only the method is wrong.
  HttpReply Handle(std::string_view method, const HttpRequest& request) const;

 private:
  std::vector<HttpRoute> routes_;
};

}  // namespace baton
