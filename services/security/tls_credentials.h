// One side's certificate, key and authorities, checked and kept current as their files are renewed.
// Safe from any thread.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "services/security/file_watch.h"
#include "services/security/options.h"

struct ssl_ctx_st;

namespace baton {

// A part whose flag is unset is empty, and stays so.
struct TlsSnapshot {
  // PEM that OpenSSL has read.
  std::string chain;
  std::string key;
  std::string authorities;
  // The same for a server. It verifies the certificate of a client that has one, and leaves it to
  // the Gate to refuse a client that has none.
  std::shared_ptr<ssl_ctx_st> server_context;
};

class TlsCredentials {
 public:
  // An error names the flag and the file.
  static absl::StatusOr<std::shared_ptr<TlsCredentials>> Load(const TlsOptions& options);

  std::shared_ptr<const TlsSnapshot> current() const;

  // Calls `listener` now and after every renewal. It must own what it uses.
  void Subscribe(std::function<void(const TlsSnapshot&)> listener);

 private:
  TlsCredentials() = default;

  void Replace(TlsSnapshot snapshot);

  mutable std::mutex mutex_;
  std::shared_ptr<const TlsSnapshot> current_;
  std::vector<std::function<void(const TlsSnapshot&)>> listeners_;
  std::unique_ptr<FileWatch> watch_;
};

}  // namespace baton
