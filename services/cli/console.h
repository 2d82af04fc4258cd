// Standard input and output, which carry a command's data; logs go to standard error. For the main
// thread.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace baton {

// Writes and flushes. Fails as on a full disk, so that a cut-off result is no success.
absl::Status Print(std::string_view text);

// All of standard input, without a byte-order mark. Fails unless it is UTF-8.
absl::StatusOr<std::string> ReadStandardInput();

// Protobuf strings hold nothing else. The error names `what`.
absl::Status RequireUtf8(std::string_view text, std::string_view what);

}  // namespace baton
