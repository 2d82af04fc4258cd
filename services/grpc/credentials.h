// gRPC's credentials, made from Baton's. They follow the renewals of `tls`. Safe from any thread.
#pragma once

#include <memory>

namespace grpc {
class ChannelCredentials;
class ServerCredentials;
}  // namespace grpc

namespace baton {

class Gate;
class TlsCredentials;

// Plaintext if `tls` is null. A `gate` sees every call before its first message is parsed.
std::shared_ptr<grpc::ServerCredentials> MakeServerCredentials(TlsCredentials* tls,
                                                               std::shared_ptr<const Gate> gate);

// If `tls` has no authorities, the system's are trusted.
std::shared_ptr<grpc::ChannelCredentials> MakeChannelCredentials(TlsCredentials& tls);

}  // namespace baton
