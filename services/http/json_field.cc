#include "services/http/json_field.h"

#include <cstddef>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// A client's key can be megabytes long.
constexpr size_t kMaxKeyBytesInPath = 64;

}  // namespace

JsonField JsonField::operator[](std::string_view key) const {
  return {is_set() ? FindMember(*value_, key) : nullptr,
          absl::StrCat(path_, path_.empty() ? "" : ".", key)};
}

absl::Status JsonField::Error(std::string_view complaint) const {
  const std::string_view name = path_.empty() ? std::string_view("the request body") : path_;
  return absl::InvalidArgumentError(absl::StrCat(name, " ", complaint));
}

absl::Status JsonField::RequireObject() const {
  return is_set() && value_->is_object() ? absl::OkStatus() : Error("must be an object");
}

absl::Status JsonField::ForEachItem(absl::FunctionRef<absl::Status(const JsonField&)> visit) const {
  if (!is_set()) return absl::OkStatus();
  if (!value_->is_array()) return Error("must be an array");
  for (size_t i = 0; i < value_->size(); ++i) {
    ABSL_RETURN_IF_ERROR(visit({&(*value_)[i], absl::StrCat(path_, "[", i, "]")}));
  }
  return absl::OkStatus();
}

absl::Status JsonField::ForEachMember(
    absl::FunctionRef<absl::Status(std::string_view, const JsonField&)> visit) const {
  if (!is_set()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(RequireObject());
  for (const auto& [key, member] : value_->get_ref<const Json::object_t&>()) {
    if (member.is_null()) continue;
    const std::string_view shown = std::string_view(key).substr(0, kMaxKeyBytesInPath);
    ABSL_RETURN_IF_ERROR(visit(key, {&member, absl::StrCat(path_, "[\"", shown, "\"]")}));
  }
  return absl::OkStatus();
}

}  // namespace baton
