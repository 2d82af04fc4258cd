// Copies the members of a request's JSON into the fields of a message. Safe from any thread.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "google/protobuf/repeated_field.h"
#include "google/protobuf/repeated_ptr_field.h"
#include "services/http/json_field.h"

namespace baton {

absl::StatusOr<float> RequireFloat(const JsonField& field);

// Passes a field that is set to a message's setter, so that an unset one stays unset.
template <typename Message, typename T>
absl::Status Copy(const JsonField& field, Message& message, void (Message::*set)(T)) {
  if (!field.is_set()) return absl::OkStatus();
  if constexpr (std::is_same_v<T, float>) {
    ABSL_ASSIGN_OR_RETURN(const float value, RequireFloat(field));
    (message.*set)(value);
  } else {
    ABSL_ASSIGN_OR_RETURN(const T value, field.Require<T>());
    (message.*set)(value);
  }
  return absl::OkStatus();
}

// These append the items of an array.
absl::Status ReadTokenIds(const JsonField& field, google::protobuf::RepeatedField<int32_t>& ids);
absl::Status ReadStrings(const JsonField& field,
                         google::protobuf::RepeatedPtrField<std::string>& strings);

}  // namespace baton
