#include "services/security/gate.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// For probes and scrapers, which often can show neither a key nor a certificate. Reflection tells
// only what the .proto files do.
constexpr std::array<std::string_view, 3> kOpenPaths = {"/health", "/ready", "/metrics"};
constexpr std::array<std::string_view, 3> kOpenServices = {
    "/grpc.health.v1.Health/", "/grpc.reflection.v1.ServerReflection/",
    "/grpc.reflection.v1alpha.ServerReflection/"};
constexpr std::string_view kAdminService = "/baton.v1.Admin/";
constexpr std::string_view kAdminPaths = "/admin/";

// The page is the same on every server, and is where a person types the keys.
bool IsOpenPath(std::string_view path) {
  return std::ranges::count(kOpenPaths, path) > 0 || path == "/" || path.starts_with("/page/");
}

bool IsAdminPath(std::string_view path) {
  return path.starts_with(kAdminPaths) || path == kLoadAdapterPath || path == kUnloadAdapterPath;
}

// Empty if the header has none.
std::string_view KeyOf(const Caller& caller) {
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(caller.authorization, kScheme)) return "";
  return absl::StripAsciiWhitespace(caller.authorization.substr(kScheme.size()));
}

absl::Status KeyError(std::string_view key, std::string_view flag) {
  if (!key.empty()) {
    return absl::UnauthenticatedError(absl::StrCat("the key is not this server's ", flag));
  }
  return absl::UnauthenticatedError(
      absl::StrCat("this call needs the server's ", flag, ", sent as `Authorization: Bearer KEY`"));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Gate>> Gate::Load(const ServerSecurity& options,
                                                       RefusalListener on_refusal) {
  std::shared_ptr<Gate> self(new Gate);
  self->on_refusal_ = std::move(on_refusal);
  self->key_flag_ = options.key.flag;
  ABSL_ASSIGN_OR_RETURN(self->keys_, KeySet::Load(options.key));
  ABSL_ASSIGN_OR_RETURN(self->admin_keys_, KeySet::Load(options.admin_key));
  self->needs_certificate_ = !options.tls.ca_certs.empty();
  ABSL_ASSIGN_OR_RETURN(self->cors_, Cors::Create(options.cors));
  return self;
}

absl::Status Gate::CheckHttp(std::string_view path, const Caller& caller) const {
  if (IsOpenPath(path)) return absl::OkStatus();
  return Report(path, caller, Check(caller, IsAdminPath(path)));
}

absl::Status Gate::CheckRpc(std::string_view method, const Caller& caller) const {
  const auto has_method = [method](std::string_view service) {
    return method.starts_with(service);
  };
  if (std::ranges::any_of(kOpenServices, has_method)) return absl::OkStatus();
  return Report(method, caller, Check(caller, has_method(kAdminService)));
}

absl::Status Gate::Report(std::string_view target, const Caller& caller,
                          absl::Status status) const {
  if (status.ok()) return status;
  LOG_EVERY_N_SEC(WARNING, 10) << "Refused a call: " << status.message();
  if (on_refusal_) on_refusal_(target, caller, status.code());
  return status;
}

absl::Status Gate::Check(const Caller& caller, bool is_admin_call) const {
  ABSL_RETURN_IF_ERROR(cors_.CheckOrigin(caller.web));
  if (needs_certificate_ && !caller.has_certificate) {
    return absl::UnauthenticatedError("this call needs a client certificate");
  }
  const std::string_view key = KeyOf(caller);
  if (is_admin_call) return CheckAdminKey(key);
  return keys_->empty() || keys_->Contains(key) ? absl::OkStatus() : KeyError(key, key_flag_);
}

absl::Status Gate::CheckAdminKey(std::string_view key) const {
  if (admin_keys_->empty() && is_open()) return absl::OkStatus();
  if (admin_keys_->Contains(key)) return absl::OkStatus();
  const absl::StatusCode code = keys_->Contains(key) ? absl::StatusCode::kPermissionDenied
                                                     : absl::StatusCode::kUnauthenticated;
  // Left open, they would let anyone stop the workers of a server that checks its clients.
  if (admin_keys_->empty()) {
    return {code,
            absl::StrCat("admin calls are off, since the server has ",
                         keys_->empty() ? "--ssl-ca-certs" : key_flag_, " but no ", kAdminKeyFlag)};
  }
  return {code, KeyError(key, kAdminKeyFlag).message()};
}

}  // namespace baton
