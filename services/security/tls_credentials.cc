#include "services/security/tls_credentials.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509.h>

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

template <auto Free>
struct Deleter {
  void operator()(auto* object) const { Free(object); }
};
using Bio = std::unique_ptr<BIO, Deleter<BIO_free>>;
using Certificate = std::unique_ptr<X509, Deleter<X509_free>>;
using PrivateKey = std::unique_ptr<EVP_PKEY, Deleter<EVP_PKEY_free>>;

// TLS 1.2 only with forward secrecy and authenticated encryption, as all of 1.3 has.
constexpr char kTls12Ciphers[] = "ECDHE+AESGCM:ECDHE+CHACHA20";

// Otherwise OpenSSL would ask for one at the terminal.
int NoPassword(char*, int, int, void*) { return -1; }

std::string_view TakeOpenSslError() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown error";
}

Bio ReaderOf(std::string_view text) {
  return Bio(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

std::string TextOf(BIO* bio) {
  char* data = nullptr;
  const long size = BIO_get_mem_data(bio, &data);
  return {data, static_cast<size_t>(size)};
}

// gRPC gets PEM written anew, so that it has exactly what was checked here.
std::string PemOf(std::span<const Certificate> certificates) {
  const Bio bio(BIO_new(BIO_s_mem()));
  for (const Certificate& certificate : certificates) {
    CHECK(PEM_write_bio_X509(bio.get(), certificate.get()));
  }
  return TextOf(bio.get());
}

std::string PemOf(const PrivateKey& key) {
  const Bio bio(BIO_new(BIO_s_mem()));
  CHECK(PEM_write_bio_PrivateKey(bio.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr));
  return TextOf(bio.get());
}

absl::StatusOr<std::vector<Certificate>> ParseCertificates(const SecretFile& file,
                                                           std::string_view text) {
  ERR_clear_error();
  const Bio bio = ReaderOf(text);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509_AUX(bio.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return file.Error(absl::StrCat("certificate ", certificates.size() + 1, " is damaged (",
                                   TakeOpenSslError(), ")"));
  }
  ERR_clear_error();
  if (certificates.empty()) return file.Error("it holds no PEM certificate");
  return certificates;
}

absl::StatusOr<PrivateKey> ParseKey(const SecretFile& file, std::string_view text) {
  PrivateKey key(PEM_read_bio_PrivateKey(ReaderOf(text).get(), nullptr, NoPassword, nullptr));
  ERR_clear_error();
  if (key != nullptr) return key;
  if (absl::StrContains(text, "ENCRYPTED")) {
    return file.Error("the key has a password; remove it with `openssl pkey`");
  }
  return file.Error(absl::StrContains(text, "PRIVATE KEY") ? "the private key is damaged"
                                                           : "it holds no PEM private key");
}

std::shared_ptr<SSL_CTX> NewServerContext() {
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  CHECK(context != nullptr) << TakeOpenSslError();
  CHECK(SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION));
  CHECK(SSL_CTX_set_cipher_list(context.get(), kTls12Ciphers));
  // No resumption, so that every connection is checked against the authorities of the moment.
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_session_cache_mode(context.get(), SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context.get(), 0);
  return context;
}

bool HasExpired(const Certificate& certificate) {
  return X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0;
}

absl::Status AddIdentity(const SecretFile& chain_file, std::string_view chain_text,
                         const SecretFile& key_file, std::string_view key_text,
                         TlsSnapshot& snapshot) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Certificate> chain,
                        ParseCertificates(chain_file, chain_text));
  ABSL_ASSIGN_OR_RETURN(const PrivateKey key, ParseKey(key_file, key_text));
  X509* const leaf = chain.front().get();
  if (X509_check_private_key(leaf, key.get()) != 1) {
    ERR_clear_error();
    return key_file.Error(absl::StrCat("it is not the key of the first certificate in ",
                                       chain_file.flag, " ", chain_file.path));
  }
  // Clients may have another path than an intermediate offers, so only this one must be valid.
  if (HasExpired(chain.front())) return chain_file.Error("the certificate has expired");

  SSL_CTX* const context = snapshot.server_context.get();
  bool ok = SSL_CTX_use_certificate(context, leaf) == 1 &&
            SSL_CTX_use_PrivateKey(context, key.get()) == 1;
  for (const Certificate& issuer : std::span(chain).subspan(1)) {
    ok = ok && SSL_CTX_add1_chain_cert(context, issuer.get()) == 1;
  }
  if (!ok) return chain_file.Error(absl::StrCat("it cannot be used (", TakeOpenSslError(), ")"));
  snapshot.chain = PemOf(chain);
  snapshot.key = PemOf(key);
  return absl::OkStatus();
}

absl::Status AddAuthorities(const SecretFile& file, std::string_view text, TlsSnapshot& snapshot) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Certificate> authorities, ParseCertificates(file, text));
  if (std::ranges::all_of(authorities, HasExpired))
    return file.Error("every authority has expired");
  SSL_CTX* const context = snapshot.server_context.get();
  for (const Certificate& authority : authorities) {
    CHECK(X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get()));
  }
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  snapshot.authorities = PemOf(authorities);
  return absl::OkStatus();
}

// The positions of the files in a FileWatch.
enum Part { kChain, kKey, kAuthorities };

absl::StatusOr<TlsSnapshot> Parse(std::span<const SecretFile> files,
                                  std::span<const std::string> texts) {
  TlsSnapshot snapshot{.server_context = NewServerContext()};
  if (!files[kChain].path.empty()) {
    const Part key = files[kKey].path.empty() ? kChain : kKey;
    if (key == kChain && !absl::StrContains(texts[kChain], "PRIVATE KEY")) {
      return files[kChain].Error(
          absl::StrCat("it holds no private key, and ", files[kKey].flag, " is not set"));
    }
    ABSL_RETURN_IF_ERROR(
        AddIdentity(files[kChain], texts[kChain], files[key], texts[key], snapshot));
  }
  if (!files[kAuthorities].path.empty()) {
    ABSL_RETURN_IF_ERROR(AddAuthorities(files[kAuthorities], texts[kAuthorities], snapshot));
  }
  return snapshot;
}

}  // namespace

absl::StatusOr<std::shared_ptr<TlsCredentials>> TlsCredentials::Load(const TlsOptions& options) {
  const std::vector<SecretFile> files = {{options.flag_prefix + "-certfile", options.certfile},
                                         {options.flag_prefix + "-keyfile", options.keyfile},
                                         {options.flag_prefix + "-ca-certs", options.ca_certs}};
  if (options.certfile.empty() && !options.keyfile.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(files[kKey].flag, " needs ", files[kChain].flag));
  }
  std::shared_ptr<TlsCredentials> self(new TlsCredentials);
  const auto apply = [&tls = *self, files](std::span<const std::string> texts) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(TlsSnapshot snapshot, Parse(files, texts));
    tls.Replace(std::move(snapshot));
    return absl::OkStatus();
  };
  ABSL_ASSIGN_OR_RETURN(self->watch_, FileWatch::Start(files, apply));
  return self;
}

std::shared_ptr<const TlsSnapshot> TlsCredentials::current() const {
  const std::lock_guard lock(mutex_);
  return current_;
}

void TlsCredentials::Subscribe(std::function<void(const TlsSnapshot&)> listener) {
  const std::lock_guard lock(mutex_);
  listener(*current_);
  listeners_.push_back(std::move(listener));
}

void TlsCredentials::Replace(TlsSnapshot snapshot) {
  const std::lock_guard lock(mutex_);
  current_ = std::make_shared<const TlsSnapshot>(std::move(snapshot));
  for (const auto& listener : listeners_) listener(*current_);
}

}  // namespace baton
