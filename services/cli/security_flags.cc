#include "services/cli/security_flags.h"

namespace baton {
namespace {

constexpr char kGroup[] = "Security";

template <typename Field>
Flag& AddNonEmpty(FlagSet& flags, const std::string& name, Field& field,
                  const std::string& type_name, const std::string& help) {
  Flag& flag = flags.Add(name, field, help);
  flag.type_name = type_name;
  flag.refuses_empty = true;
  return flag;
}

void AddKeyFlags(FlagSet& flags, const std::string& name, KeyOptions& options,
                 const std::string& help) {
  options.flag = name;
  Flag& typed = AddNonEmpty(flags, name, options.values, "KEY", help);
  Flag& file = AddNonEmpty(flags, name + "-file", options.file, "FILE",
                           "The same from a file, one per line; other users cannot see it in `ps`");
  typed.kind = Flag::Kind::kRepeated;
  typed.alternative = file.name;
  file.alternative = typed.name;
}

void AddTlsFlags(FlagSet& flags, TlsOptions& options, const std::string& certfile_help,
                 const std::string& ca_certs_help) {
  const std::string& prefix = options.flag_prefix;
  AddNonEmpty(flags, prefix + "-certfile", options.certfile, "FILE", certfile_help);
  AddNonEmpty(flags, prefix + "-keyfile", options.keyfile, "FILE",
              "Its private key, unless that is in the same file");
  AddNonEmpty(flags, prefix + "-ca-certs", options.ca_certs, "FILE", ca_certs_help);
}

void AddServerNameFlag(FlagSet& flags, ClientSecurity& options) {
  AddNonEmpty(flags, options.tls.flag_prefix + "-server-name", options.server_name, "NAME",
              "The name that the other side's certificate must have. Default: its host");
}

void AddCorsFlags(FlagSet& flags, CorsOptions& options) {
  flags.StartGroup("Web pages of other origins (CORS)");
  const auto add_list = [&flags](const char* name, std::string& field, const std::string& help) {
    flags.Add(name, field, help).type_name = "LIST";
  };
  add_list(kAllowedOriginsFlag, options.origins,
           "The origins whose pages may call, as a JSON array or between commas; * is any. "
           "Default: none");
  add_list(kAllowedMethodsFlag, options.methods, "The methods that they may use");
  add_list(kAllowedHeadersFlag, options.headers, "The headers that they may send");
  flags.AddSwitch("--allow-credentials", options.allow_credentials,
                  "They may also send cookies and client certificates");
}

}  // namespace

void AddApiSecurityFlags(FlagSet& flags, ServerSecurity& options) {
  flags.StartGroup(kGroup);
  AddKeyFlags(flags, kApiKeyFlag, options.key, "Keys, between commas, of which clients need one");
  AddKeyFlags(flags, kAdminKeyFlag, options.admin_key,
              "Keys for `baton status`, `baton drain` and loading adapters");
  AddTlsFlags(flags, options.tls, "A PEM certificate chain, which turns on TLS on both ports",
              "Clients need a certificate from one of these authorities");
  AddCorsFlags(flags, options.cors);
}

void AddWorkerLinkFlags(FlagSet& flags, ClientSecurity& options) {
  flags.StartGroup("Security towards workers");
  options.tls.flag_prefix = "--worker-ssl";
  AddKeyFlags(flags, kWorkerTokenFlag, options.key, "The token to show; of several, the first");
  AddTlsFlags(flags, options.tls, "A PEM certificate chain to show",
              "Turns on TLS; workers need a certificate from one of these authorities");
  AddServerNameFlag(flags, options);
}

void AddWorkerSecurityFlags(FlagSet& flags, ServerSecurity& options) {
  flags.StartGroup(kGroup);
  options.tls_covers_http = false;
  AddKeyFlags(flags, kWorkerTokenFlag, options.key,
              "Tokens, between commas, of which routers need one");
  AddTlsFlags(flags, options.tls, "A PEM certificate chain, which turns on TLS on the gRPC port",
              "Routers need a certificate from one of these authorities");
}

void AddClientSecurityFlags(FlagSet& flags, const std::string& key_flag, ClientSecurity& options) {
  flags.StartGroup(kGroup);
  AddKeyFlags(flags, key_flag, options.key, "The key to show; of several, the first");
  flags.AddSwitch("--tls", options.force_tls, "Use TLS, and trust the system's authorities");
  AddTlsFlags(flags, options.tls, "A PEM certificate chain to show",
              "Use TLS, and trust only these authorities");
  AddServerNameFlag(flags, options);
}

}  // namespace baton
