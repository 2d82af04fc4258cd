// What Baton's gRPC clients and services share. Safe from any thread.
#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"

namespace grpc {
class Channel;
class Status;
}  // namespace grpc

namespace baton {

// A plaintext channel to host:port with a connection of its own. It ignores proxy variables, takes
// replies as large as a model card, retries a refused connection quickly, and notices a dead peer.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address);

// The two kinds of status have the same codes.
grpc::Status ToGrpcStatus(const absl::Status& status);
absl::Status FromGrpcStatus(const grpc::Status& status);

// What a client command says when its first call to --target has failed with `cause`.
absl::Status NoRouterError(const std::string& target, const grpc::Status& cause);

}  // namespace baton
