// What Baton's gRPC clients and services share. Safe from any thread.
#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "services/security/options.h"

namespace grpc {
class Channel;
class ChannelCredentials;
class ClientContext;
class Status;
}  // namespace grpc

namespace baton {

class KeySet;
class TlsCredentials;

// How a client reaches servers and proves who it is. Copies share their keys and certificates.
class Dialer {
 public:
  // An error names the flag at fault.
  static absl::StatusOr<Dialer> Create(const ClientSecurity& options);

  // Plaintext, with no key.
  Dialer() = default;

  // For addresses that were looked up from `name`, which their certificates must then have, unless
  // the options named another.
  Dialer ForName(const std::string& name) const;

  // A channel to host:port with a connection of its own. It ignores proxy variables, takes replies
  // as large as a model card, retries a refused connection quickly, and notices a dead peer.
  std::shared_ptr<grpc::Channel> Open(const std::string& address) const;
  // Adds the key, if there is one, to a call that has not started.
  void Authorize(grpc::ClientContext& context) const;

  bool uses_tls() const { return tls_ != nullptr; }

  // What a client command says when its first call to --target has failed with `cause`.
  absl::Status ExplainFailure(const std::string& target, const grpc::Status& cause) const;

 private:
  std::shared_ptr<const KeySet> keys_;
  std::shared_ptr<TlsCredentials> tls_;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::string server_name_;
};

// The two kinds of status have the same codes.
grpc::Status ToGrpcStatus(const absl::Status& status);
absl::Status FromGrpcStatus(const grpc::Status& status);

}  // namespace baton
