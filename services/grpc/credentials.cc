#include "services/grpc/credentials.h"

#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "grpc/credentials.h"
#include "grpc/grpc_security_constants.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/security/auth_metadata_processor.h"
#include "grpcpp/security/tls_certificate_provider.h"
#include "grpcpp/security/tls_credentials_options.h"
#include "services/grpc/channel.h"
#include "services/log/request_log.h"
#include "services/security/gate.h"
#include "services/security/tls_credentials.h"

namespace baton {
namespace {

using grpc::experimental::InMemoryCertificateProvider;

class GateProcessor final : public grpc::AuthMetadataProcessor {
 public:
  explicit GateProcessor(std::shared_ptr<const Gate> gate) : gate_(std::move(gate)) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* context, OutputMetadata*,
                       OutputMetadata*) override {
    const auto value_of = [&metadata](const char* name) -> std::string_view {
      const auto found = metadata.find(name);
      if (found == metadata.end()) return "";
      return {found->second.data(), found->second.size()};
    };
    const Caller caller{
        .authorization = value_of("authorization"),
        .has_certificate = !context->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty(),
        .request_id = value_of(kRequestIdHeader)};
    return ToGrpcStatus(gate_->CheckRpc(value_of(":path"), caller));
  }

 private:
  const std::shared_ptr<const Gate> gate_;
};

// grpc::InsecureServerCredentials aborts when it is given a processor, though the core runs one.
class PlaintextCredentials final : public grpc::ServerCredentials {
 public:
  PlaintextCredentials() : ServerCredentials(grpc_insecure_server_credentials_create()) {}
};

std::shared_ptr<InMemoryCertificateProvider> ProviderOf(TlsCredentials& tls) {
  auto provider = std::make_shared<InMemoryCertificateProvider>();
  tls.Subscribe([provider](const TlsSnapshot& snapshot) {
    if (!snapshot.authorities.empty()) CHECK_OK(provider->UpdateRoot(snapshot.authorities));
    if (snapshot.chain.empty()) return;
    const grpc::experimental::IdentityKeyOrSignerCertPair pair{snapshot.key, snapshot.chain};
    CHECK_OK(provider->UpdateIdentityKeyCertPair(std::vector{pair}));
  });
  return provider;
}

std::shared_ptr<grpc::ServerCredentials> TlsServerCredentialsOf(TlsCredentials& tls) {
  const auto provider = ProviderOf(tls);
  auto options = grpc::experimental::TlsServerCredentialsOptions::Create(provider);
  CHECK_OK(options);
  if (!tls.current()->authorities.empty()) {
    options->set_root_certificate_provider(provider);
    // The gate refuses those who show none, but lets them ask for the health.
    options->set_cert_request_type(GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(*options);
}

}  // namespace

std::shared_ptr<grpc::ServerCredentials> MakeServerCredentials(TlsCredentials* tls,
                                                               std::shared_ptr<const Gate> gate) {
  std::shared_ptr<grpc::ServerCredentials> credentials =
      tls != nullptr ? TlsServerCredentialsOf(*tls) : std::make_shared<PlaintextCredentials>();
  if (gate != nullptr) {
    credentials->SetAuthMetadataProcessor(std::make_shared<GateProcessor>(std::move(gate)));
  }
  return credentials;
}

std::shared_ptr<grpc::ChannelCredentials> MakeChannelCredentials(TlsCredentials& tls) {
  const auto provider = ProviderOf(tls);
  grpc::experimental::TlsChannelCredentialsOptions options;
  if (!tls.current()->authorities.empty()) options.set_root_certificate_provider(provider);
  if (!tls.current()->chain.empty()) options.set_identity_certificate_provider(provider);
  return grpc::experimental::TlsCredentials(options);
}

}  // namespace baton
