// Keys and certificates as an operator names them; docs/security.md is their manual. Each struct
// carries the name of its flags, for errors.
#pragma once

#include <string>
#include <vector>

namespace baton {

inline constexpr char kApiKeyFlag[] = "--api-key";
inline constexpr char kAdminKeyFlag[] = "--admin-key";
inline constexpr char kWorkerTokenFlag[] = "--worker-token";
inline constexpr char kAllowedOriginsFlag[] = "--allowed-origins";
inline constexpr char kAllowedMethodsFlag[] = "--allowed-methods";
inline constexpr char kAllowedHeadersFlag[] = "--allowed-headers";

// FLAG and FLAG-file.
struct KeyOptions {
  std::string flag;
  // As typed: each holds keys between commas.
  std::vector<std::string> values;
  std::string file;

  bool is_set() const { return !values.empty() || !file.empty(); }
};

// The paths in PREFIX-certfile, PREFIX-keyfile and PREFIX-ca-certs.
struct TlsOptions {
  std::string flag_prefix = "--ssl";
  std::string certfile;
  // Empty if the key is in `certfile`.
  std::string keyfile;
  std::string ca_certs;

  bool is_set() const { return !certfile.empty() || !keyfile.empty() || !ca_certs.empty(); }
};

// The lists are as typed: a JSON array, or items between commas.
struct CorsOptions {
  std::string origins;
  std::string methods = "*";
  std::string headers = "*";
  bool allow_credentials = false;
};

struct ServerSecurity {
  // Opens every call but those of the Admin service and under /admin/.
  KeyOptions key = {.flag = kApiKeyFlag};
  KeyOptions admin_key = {.flag = kAdminKeyFlag};
  TlsOptions tls;
  CorsOptions cors;
  // False for a worker, whose HTTP port has only probes and metrics.
  bool tls_covers_http = true;
};

struct ClientSecurity {
  // The first is presented.
  KeyOptions key;
  TlsOptions tls;
  // TLS even if nothing else here asks for it, trusting the system's authorities.
  bool force_tls = false;
  // The name that the server's certificate must have. Empty is the host that is dialled.
  std::string server_name;

  bool uses_tls() const { return force_tls || tls.is_set() || !server_name.empty(); }
};

}  // namespace baton
