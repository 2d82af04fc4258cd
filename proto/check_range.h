// One wording for a number that a message has out of range. Safe from any thread.
#pragma once

#include <limits>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace baton {

// INVALID_ARGUMENT, naming `field`, unless the value is in the range, which NaN never is. The
// largest T as `high` means no upper limit.
template <typename T>
absl::Status CheckRange(std::string_view field, T value, T low,
                        T high = std::numeric_limits<T>::max()) {
  if (value >= low && value <= high) return absl::OkStatus();
  const std::string range = high == std::numeric_limits<T>::max()
                                ? absl::StrCat("a number of at least ", low)
                                : absl::StrCat("between ", low, " and ", high);
  return absl::InvalidArgumentError(absl::StrCat(field, " must be ", range, ", not ", value));
}

}  // namespace baton
