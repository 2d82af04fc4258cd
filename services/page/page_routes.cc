#include "services/page/page_routes.h"

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace baton {
namespace {

struct PageFile {
  std::string_view name;
  std::string_view content;
};

constexpr PageFile kFiles[] = {
#include "page_files.inc"
};

// Only the page's own files load, it talks only to its server, and no string can become markup.
constexpr char kContentSecurityPolicy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

std::string_view MediaTypeOf(std::string_view name) {
  if (name.ends_with(".html")) return "text/html";
  if (name.ends_with(".css")) return "text/css";
  return name.ends_with(".svg") ? "image/svg+xml" : "text/javascript";
}

HttpResponse ResponseOf(const PageFile& file) {
  return {.content_type = absl::StrCat(MediaTypeOf(file.name), "; charset=utf-8"),
          .body = std::string(file.content),
          .headers = {{"Content-Security-Policy", kContentSecurityPolicy},
                      {"X-Content-Type-Options", "nosniff"},
                      {"Referrer-Policy", "same-origin"},
                      // After an upgrade, old and new files must not mix.
                      {"Cache-Control", "no-cache"}}};
}

}  // namespace

std::vector<HttpRoute> PageRoutes() {
  std::vector<HttpRoute> routes;
  for (const PageFile& file : kFiles) {
    routes.push_back({"GET", file.name == "index.html" ? "/" : absl::StrCat("/page/", file.name),
                      [&file](const HttpRequest&) { return ResponseOf(file); }});
  }
  return routes;
}

}  // namespace baton
