#include "services/cli/console.h"

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "router/text/unicode.h"

namespace baton {

absl::Status Print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    return absl::ErrnoToStatus(errno, "cannot write to standard output");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadStandardInput() {
  std::string text;
  std::array<char, 1 << 16> chunk{};
  while (std::feof(stdin) == 0) {
    text.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), stdin));
    if (std::ferror(stdin) != 0) return absl::ErrnoToStatus(errno, "cannot read standard input");
  }
  ABSL_RETURN_IF_ERROR(RequireUtf8(text, "standard input"));
  return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

absl::Status RequireUtf8(std::string_view text, std::string_view what) {
  const size_t offset = FindInvalidUtf8(text);
  if (offset == std::string_view::npos) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(what, " is not UTF-8 at byte ", offset));
}

}  // namespace baton
