// What every reader of a text file or a request does first. Safe from any thread.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace baton {

// `contents` without a UTF-8 byte-order mark. Refuses UTF-16, naming `what`: without a mark of its
// own that can be valid UTF-8, but it has zero bytes, which no text has.
inline absl::StatusOr<std::string_view> TextOfFile(std::string_view contents,
                                                   std::string_view what) {
  if (contents.starts_with("\xFF\xFE") || contents.starts_with("\xFE\xFF") ||
      absl::StrContains(contents, '\0')) {
    return absl::InvalidArgumentError(absl::StrCat(what, " is UTF-16 or binary; save it as UTF-8"));
  }
  return absl::StripPrefix(contents, "\xEF\xBB\xBF");
}

}  // namespace baton
