#include "services/http/json_text.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "proto/json.h"

namespace baton {

void AppendJsonString(std::string_view text, std::string& out) {
  const auto is_plain = [](char c) { return absl::ascii_isprint(c) && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, is_plain)) {
    absl::StrAppend(&out, "\"", text, "\"");
  } else {
    // Clients such as httpx would take these for the end of an event's line.
    out += absl::StrReplaceAll(
        DumpJson(text), {{"\u0085", "\\u0085"}, {"\u2028", "\\u2028"}, {"\u2029", "\\u2029"}});
  }
}

}  // namespace baton
