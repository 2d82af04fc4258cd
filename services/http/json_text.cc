#include "services/http/json_text.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/json.h"

namespace baton {

void AppendJsonString(std::string_view text, std::string& out) {
  const auto is_plain = [](char c) { return absl::ascii_isprint(c) && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, is_plain)) {
    absl::StrAppend(&out, "\"", text, "\"");
  } else {
    out += DumpJson(text);
  }
}

}  // namespace baton
