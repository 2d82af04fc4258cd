#include "services/http/errors.h"

#include "absl/strings/str_cat.h"
#include "services/http/json_text.h"

namespace baton {
namespace {

int HttpStatusOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kUnimplemented:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kCancelled:
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

std::string_view ErrorType(int http_status) {
  if (http_status == 429) return "rate_limit_error";
  return http_status < 500 ? "invalid_request_error" : "server_error";
}

std::string_view CodeJsonOf(const absl::Status& error) {
  if (absl::IsUnauthenticated(error)) return R"("invalid_api_key")";
  return absl::IsNotFound(error) ? R"("model_not_found")" : "null";
}

HttpResponse MakeError(int http_status, std::string_view message, std::string_view code_json) {
  HttpResponse response{.status = http_status, .body = R"({"error":{"message":)"};
  AppendJsonString(message, response.body);
  absl::StrAppend(&response.body, R"(,"type":")", ErrorType(http_status),
                  R"(","param":null,"code":)", code_json, "}}");
  if (http_status == 429 || http_status == 503) response.headers.emplace_back("Retry-After", "1");
  if (http_status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

}  // namespace

HttpResponse ErrorResponse(int http_status, std::string_view message) {
  return MakeError(http_status, message, "null");
}

HttpResponse ErrorResponse(const absl::Status& error) {
  return MakeError(HttpStatusOf(error.code()), error.message(), CodeJsonOf(error));
}

}  // namespace baton
