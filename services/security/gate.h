// Decides who may make which call, for both protocols. Whatever is not listed as open is guarded,
// so a new route or method needs no code here. Safe from any thread.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "services/security/cors.h"
#include "services/security/key_set.h"
#include "services/security/options.h"

namespace baton {

// Admin calls that lie where vLLM has them, outside /admin/.
inline constexpr char kLoadAdapterPath[] = "/v1/load_lora_adapter";
inline constexpr char kUnloadAdapterPath[] = "/v1/unload_lora_adapter";

struct Caller {
  // The value of its Authorization header.
  std::string_view authorization;
  // It showed a certificate, which the handshake has verified.
  bool has_certificate = false;
  // Only passed on, to a RefusalListener.
  std::string_view request_id;
  WebCaller web;
};

// Gets the path or method of a refused call, on the server's thread. It must not wait.
using RefusalListener =
    std::function<void(std::string_view target, const Caller& caller, absl::StatusCode code)>;

class Gate {
 public:
  // `on_refusal` may be empty.
  static absl::StatusOr<std::shared_ptr<const Gate>> Load(const ServerSecurity& options,
                                                          RefusalListener on_refusal = {});

  // Whether it lets everyone run the model.
  bool is_open() const { return keys_->empty() && !needs_certificate_; }

  std::vector<std::string> keys() const { return keys_->all(); }
  const Cors& cors() const { return cors_; }

  // OK, UNAUTHENTICATED, or PERMISSION_DENIED for a foreign web page or an API key on an admin
  // call. `path` is decoded and has no query; `method` is "/SERVICE/METHOD".
  absl::Status CheckHttp(std::string_view path, const Caller& caller) const;
  absl::Status CheckRpc(std::string_view method, const Caller& caller) const;

 private:
  Gate() = default;

  absl::Status Report(std::string_view target, const Caller& caller, absl::Status status) const;
  absl::Status Check(const Caller& caller, bool is_admin_call) const;
  absl::Status CheckAdminKey(std::string_view key) const;

  RefusalListener on_refusal_;
  std::string key_flag_;
  std::unique_ptr<KeySet> keys_;
  std::unique_ptr<KeySet> admin_keys_;
  bool needs_certificate_ = false;
  Cors cors_;
};

}  // namespace baton
