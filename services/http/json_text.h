// Appends JSON values to a string. Replies are written this way, with no tree in between, because a
// router writes one for every token of every stream. Safe from any thread.
#pragma once

#include <string>
#include <string_view>

namespace baton {

// A quoted string, in which invalid UTF-8 becomes U+FFFD.
void AppendJsonString(std::string_view text, std::string& out);

// An array of what `append(item)` adds to `out` for each item.
template <typename Items, typename Append>
void AppendJsonArray(const Items& items, std::string& out, const Append& append) {
  out += '[';
  std::string_view separator;
  for (const auto& item : items) {
    out += separator;
    append(item);
    separator = ",";
  }
  out += ']';
}

}  // namespace baton
