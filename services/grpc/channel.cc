#include "services/grpc/channel.h"

#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "grpcpp/grpcpp.h"
#include "services/grpc/credentials.h"
#include "services/grpc/keepalive.h"
#include "services/security/key_set.h"
#include "services/security/tls_credentials.h"

namespace baton {
namespace {

// The largest tokenizer.json files have tens of megabytes.
constexpr int kMaxReplyBytes = 256 << 20;
constexpr int kFirstReconnectMs = 100;
constexpr int kLongestReconnectMs = 500;
constexpr int kKeepaliveMs = 10'000;
// A status travels percent-encoded in a header, and clients drop headers beyond 8 KiB.
constexpr size_t kMaxStatusBytes = 2048;

}  // namespace

absl::StatusOr<Dialer> Dialer::Create(const ClientSecurity& options) {
  Dialer dialer;
  dialer.server_name_ = options.server_name;
  if (options.key.is_set()) {
    ABSL_ASSIGN_OR_RETURN(dialer.keys_, KeySet::Load(options.key));
  }
  if (options.uses_tls()) {
    ABSL_ASSIGN_OR_RETURN(dialer.tls_, TlsCredentials::Load(options.tls));
    dialer.credentials_ = MakeChannelCredentials(*dialer.tls_);
  }
  return dialer;
}

Dialer Dialer::ForName(const std::string& name) const {
  Dialer dialer = *this;
  // The dot that makes a name absolute is no part of a certificate's names.
  if (server_name_.empty()) dialer.server_name_ = absl::StripSuffix(name, ".");
  return dialer;
}

std::shared_ptr<grpc::Channel> Dialer::Open(const std::string& address) const {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxReplyBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, kFirstReconnectMs);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, kLongestReconnectMs);
  for (const auto& [name, value] : KeepaliveArguments(kKeepaliveMs)) arguments.SetInt(name, value);
  // Retries would keep a copy of what is sent, and no call here can safely be repeated.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  if (uses_tls() && !server_name_.empty()) arguments.SetSslTargetNameOverride(server_name_);
  // Without a scheme, a host named "unix" or "xds" would be taken for one.
  return grpc::CreateCustomChannel("dns:///" + address,
                                   uses_tls() ? credentials_ : grpc::InsecureChannelCredentials(),
                                   arguments);
}

void Dialer::Authorize(grpc::ClientContext& context) const {
  if (keys_ != nullptr) context.AddMetadata("authorization", "Bearer " + keys_->first());
}

absl::Status Dialer::ExplainFailure(const std::string& target, const grpc::Status& cause) const {
  const absl::Status status = FromGrpcStatus(cause);
  if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)) {
    return {status.code(), absl::StrCat("the router at ", target, " refuses: ", status.message())};
  }
  if (absl::IsUnimplemented(status)) {
    return absl::UnavailableError(absl::StrCat(
        target, " is no Baton router, though it may be a worker. Give a router with --target."));
  }
  std::string_view advice = "Start one with `baton serve`, or give its gRPC address with --target.";
  // gRPC tells a failed handshake from a closed port only in words.
  if (!absl::StrContains(status.message(), "Connection refused")) {
    advice = uses_tls() ? "Check --target, and that both sides trust each other's certificates."
                        : "Check that --target is its gRPC port, not its HTTP port. If the router "
                          "has TLS, pass --ssl-ca-certs or --tls.";
  }
  return absl::UnavailableError(absl::StrCat("no Baton router answers at ", target, ". ", advice,
                                             " (", status.message(), ")"));
}

grpc::Status ToGrpcStatus(const absl::Status& status) {
  const auto code = static_cast<grpc::StatusCode>(status.code());
  const std::string_view message = status.message();
  if (message.size() <= kMaxStatusBytes) return {code, std::string(message)};
  size_t size = kMaxStatusBytes;
  while (size > 0 && (message[size] & 0xC0) == 0x80) --size;  // Not inside a character.
  return {code, absl::StrCat(message.substr(0, size), "...")};
}

absl::Status FromGrpcStatus(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace baton
