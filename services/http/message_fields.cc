#include "services/http/message_fields.h"

#include <cmath>
#include <limits>

namespace baton {

absl::StatusOr<float> RequireFloat(const JsonField& field) {
  ABSL_ASSIGN_OR_RETURN(const double number, field.Require<double>());
  if (std::abs(number) > std::numeric_limits<float>::max()) return field.Error("is too large");
  return static_cast<float>(number);
}

absl::Status ReadTokenIds(const JsonField& field, google::protobuf::RepeatedField<int32_t>& ids) {
  return field.ForEachItem([&](const JsonField& item) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const int32_t id, item.Require<int32_t>());
    ids.Add(id);
    return absl::OkStatus();
  });
}

absl::Status ReadStrings(const JsonField& field,
                         google::protobuf::RepeatedPtrField<std::string>& strings) {
  return field.ForEachItem([&](const JsonField& item) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(*strings.Add(), item.Require<std::string>());
    return absl::OkStatus();
  });
}

}  // namespace baton
