#include "services/grpc/credentials.h"

#include <cstddef>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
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

// `value_of` gives the value of a metadata key, or nothing.
grpc::Status CheckCall(const Gate& gate, absl::FunctionRef<std::string_view(const char*)> value_of,
                       bool has_certificate) {
  const Caller caller{.authorization = value_of("authorization"),
                      .has_certificate = has_certificate,
                      .request_id = value_of(kRequestIdHeader)};
  return ToGrpcStatus(gate.CheckRpc(value_of(":path"), caller));
}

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
    return CheckCall(*gate_, value_of,
                     !context->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty());
  }

 private:
  const std::shared_ptr<const Gate> gate_;
};

// The C++ API takes a processor only with TLS. The core's takes one on any credentials.
class GatedPlaintextCredentials final : public grpc::ServerCredentials {
 public:
  explicit GatedPlaintextCredentials(std::shared_ptr<const Gate> gate)
      : ServerCredentials(grpc_insecure_server_credentials_create()) {
    grpc_server_credentials_set_auth_metadata_processor(
        c_creds(), {.process = Process, .destroy = Destroy, .state = new State(std::move(gate))});
  }

 private:
  using State = std::shared_ptr<const Gate>;

  static std::string_view TextOf(const grpc_slice& slice) {
    return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
  }

  static void Process(void* state, grpc_auth_context*, const grpc_metadata* metadata, size_t size,
                      grpc_process_auth_metadata_done_cb done, void* call) {
    const auto value_of = [entries = std::span(metadata, size)](const char* name) {
      for (const grpc_metadata& entry : entries) {
        if (TextOf(entry.key) == name) return TextOf(entry.value);
      }
      return std::string_view();
    };
    const grpc::Status status =
        CheckCall(**static_cast<State*>(state), value_of, /*has_certificate=*/false);
    done(call, nullptr, 0, nullptr, 0, static_cast<grpc_status_code>(status.error_code()),
         status.error_message().c_str());
  }

  static void Destroy(void* state) { delete static_cast<State*>(state); }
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
  if (tls == nullptr && gate == nullptr) return grpc::InsecureServerCredentials();
  if (tls == nullptr) return std::make_shared<GatedPlaintextCredentials>(std::move(gate));
  std::shared_ptr<grpc::ServerCredentials> credentials = TlsServerCredentialsOf(*tls);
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
