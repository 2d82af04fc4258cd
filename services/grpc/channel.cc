#include "services/grpc/channel.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "grpcpp/grpcpp.h"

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

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxReplyBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, kFirstReconnectMs);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, kLongestReconnectMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Retries would keep a copy of what is sent, and no call here can safely be repeated.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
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

absl::Status NoRouterError(const std::string& target, const grpc::Status& cause) {
  return absl::UnavailableError(
      absl::StrCat("no Baton router answers at ", target,
                   ". Start one with `baton serve`, or give its gRPC address with --target. (",
                   cause.error_message(), ")"));
}

}  // namespace baton
