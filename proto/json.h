// JSON as every part of Baton reads and writes it. Safe from any thread.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace baton {

// Objects keep their key order, because it reaches prompts. A lookup is therefore linear: iterate
// over a large object, never index it in a loop.
using Json = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 128;

// Parses `text` in time linear in its size. `what` names the file or field in the error. A UTF-8
// byte-order mark is skipped, and the last of several equal keys wins, as in Python.
absl::StatusOr<Json> ParseJson(std::string_view text, std::string_view what);

// Compact JSON. Never throws: invalid UTF-8 becomes U+FFFD.
std::string DumpJson(const Json& value);

// The member `key` of `object`; null if it is absent, if it is JSON null (which always means
// "unset") or if `object` is no object.
const Json* FindMember(const Json& object, std::string_view key);

// Converts to bool, int32_t, int64_t, double or std::string, or fails naming `what`. An integer
// may be written as 1.0.
template <typename T>
absl::StatusOr<T> JsonAs(const Json& value, std::string_view what);

// The member `key` as JsonAs converts it, or nothing if it is unset.
template <typename T>
absl::StatusOr<std::optional<T>> OptionalMember(const Json& object, std::string_view key) {
  const Json* member = FindMember(object, key);
  if (member == nullptr) return std::optional<T>();
  return JsonAs<T>(*member, key);
}

}  // namespace baton

// Instantiated once, in json.cc.
extern template class nlohmann::basic_json<nlohmann::ordered_map>;
