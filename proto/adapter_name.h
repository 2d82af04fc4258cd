// What an adapter may be called. Safe from any thread.
#pragma once

#include <algorithm>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"

namespace baton {

inline absl::Status CheckAdapterName(std::string_view name) {
  constexpr size_t kMaxBytes = 256;
  if (!name.empty() && name.size() <= kMaxBytes && std::ranges::all_of(name, absl::ascii_isgraph)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "an adapter's name must have 1 to 256 printable ASCII characters, and no space");
}

}  // namespace baton
