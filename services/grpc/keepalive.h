// How either end of a gRPC connection finds out that the other has frozen or vanished.
#pragma once

#include <array>
#include <utility>

#include "grpc/impl/channel_arg_names.h"

namespace baton {

// Channel arguments that ping after `period_ms` of silence, and wait as long for the answer.
constexpr std::array<std::pair<const char*, int>, 4> KeepaliveArguments(int period_ms) {
  return {{{GRPC_ARG_KEEPALIVE_TIME_MS, period_ms},
           {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, period_ms},
           // gRPC documents the one above, but waits for this one, which is otherwise a minute.
           {"grpc.http2.ping_timeout_ms", period_ms},
           {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0}}};
}

}  // namespace baton
