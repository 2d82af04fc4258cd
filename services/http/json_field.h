// Reads the members of a request's JSON object, so that an error names the whole path to its cause,
// as in "messages[2].content must be a string". An unset member (absent or null) is skipped.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/json.h"

namespace baton {

// A value and its path. It refers to the parsed document, which must outlive it.
class JsonField {
 public:
  // The document itself.
  explicit JsonField(const Json& root) : value_(&root) {}

  // The member `key`, which is unset if this is no object.
  JsonField operator[](std::string_view key) const;

  bool is_set() const { return value_ != nullptr && !value_->is_null(); }
  // Only if is_set().
  const Json& value() const { return *value_; }
  const std::string& path() const { return path_; }

  // INVALID_ARGUMENT: the path, then `complaint`.
  absl::Status Error(std::string_view complaint) const;

  // Fails unless this is an object.
  absl::Status RequireObject() const;

  // Converts as JsonAs does, and fails if unset.
  template <typename T>
  absl::StatusOr<T> Require() const {
    if (!is_set()) return Error("is required");
    return JsonAs<T>(*value_, path_);
  }

  template <typename T>
  absl::StatusOr<T> ValueOr(T fallback) const {
    if (!is_set()) return fallback;
    return JsonAs<T>(*value_, path_);
  }

  // Visits the items of an array in order, until one fails.
  absl::Status ForEachItem(absl::FunctionRef<absl::Status(const JsonField& item)> visit) const;

  // The same for the members of an object.
  absl::Status ForEachMember(
      absl::FunctionRef<absl::Status(std::string_view key, const JsonField& member)> visit) const;

 private:
  JsonField(const Json* value, std::string path) : value_(value), path_(std::move(path)) {}

  const Json* value_;
  std::string path_;
};

}  // namespace baton
