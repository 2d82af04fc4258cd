// The flags for keys, TLS and CORS; docs/security.md is their manual.
#pragma once

#include <string>

#include "services/cli/flag_set.h"
#include "services/security/options.h"

namespace baton {

// Of `serve` and `router`, towards their clients.
void AddApiSecurityFlags(FlagSet& flags, ServerSecurity& options);
// Of `router`, towards its workers.
void AddWorkerLinkFlags(FlagSet& flags, ClientSecurity& options);
// Of `worker`, towards its routers.
void AddWorkerSecurityFlags(FlagSet& flags, ServerSecurity& options);
// Of a command that calls a router with the key in `key_flag`.
void AddClientSecurityFlags(FlagSet& flags, const std::string& key_flag, ClientSecurity& options);

}  // namespace baton
