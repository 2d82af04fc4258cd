#include "services/http/route_table.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "services/http/errors.h"

namespace baton {
namespace {

bool Matches(std::string_view pattern, std::string_view path) {
  return absl::ConsumeSuffix(&pattern, "*") ? path.starts_with(pattern) : path == pattern;
}

}  // namespace

std::string PathOfTarget(std::string_view target) {
  target = target.substr(0, target.find('?'));
  if (absl::ConsumePrefix(&target, "http://") || absl::ConsumePrefix(&target, "https://")) {
    target.remove_prefix(std::min(target.find('/'), target.size()));
  }
  std::string path;
  std::string byte;
  while (!target.empty()) {
    if (target[0] == '%' && target.size() >= 3 &&
        absl::HexStringToBytes(target.substr(1, 2), &byte)) {
      path += byte;
      target.remove_prefix(3);
    } else {
      path += target[0];
      target.remove_prefix(1);
    }
  }
  return path;
}

HttpReply RouteTable::Handle(std::string_view method, const HttpRequest& request) const {
  std::vector<std::string_view> allowed;
  for (const HttpRoute& route : routes_) {
    if (!Matches(route.path, request.path)) continue;
    const bool is_get = route.method == "GET";
    if (route.method == method || (is_get && method == "HEAD")) return route.handler(request);
    allowed.emplace_back(route.method);
    if (is_get) allowed.emplace_back("HEAD");
  }
  if (allowed.empty()) {
    const auto append = [](std::string* text, const HttpRoute& route) {
      absl::StrAppend(text, route.method, " ", route.path);
    };
    return ErrorResponse(404, absl::StrCat("there is no route ", request.path, ". The routes are ",
                                           absl::StrJoin(routes_, ", ", append)));
  }

  const std::string methods = absl::StrJoin(allowed, ", ");
  HttpResponse response =
      ErrorResponse(405, absl::StrCat(request.path, " takes ", methods, ", not ", method));
  response.headers.emplace_back("Allow", methods);
  return response;
}

}  // namespace baton
