// A worker's role as --role spells it. Safe from any thread.
#pragma once

#include "baton/v1/worker.pb.h"

namespace baton {

inline const char* RoleName(v1::Role role) {
  if (role == v1::ROLE_PREFILL) return "prefill";
  return role == v1::ROLE_DECODE ? "decode" : "both";
}

}  // namespace baton
