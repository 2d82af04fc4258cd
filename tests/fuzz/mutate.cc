#include "tests/fuzz/mutate.h"

#include <vector>

#include "proto/json.h"

namespace baton {
namespace {

constexpr std::string_view kEdges = R"([
  null, true, false, 0, 1, -1, 2, 3, 16, 255, 65536, 16777216, 2147483647, 2147483648, -2147483648,
  9223372036854775807, -9223372036854775808, 18446744073709551615, 0.5, -0.5, 1.0, 1e-45, 3e38,
  1e308, "", " ", "NaN", "Infinity", "\u0000", "é", [], [[]], [null], [0], [""], {}])";

// Each step down is to a member drawn evenly, so a vocabulary does not crowd out the settings.
Json& PickValue(Json& value, std::mt19937& random) {
  if (!value.is_structured() || value.empty() || random() % 6 == 0) return value;
  return PickValue(*std::next(value.begin(), random() % value.size()), random);
}

void MutateMembers(Json& value, std::mt19937& random,
                   absl::FunctionRef<void(std::string&)> mutate_bytes) {
  const auto member = std::next(value.begin(), random() % value.size());
  if (random() % 2 == 0) {
    value.erase(member);
  } else if (value.is_array()) {
    value.push_back(Json(*member));
  } else {
    std::string key = member.key();
    mutate_bytes(key);
    value.emplace(key, Json(*member));
  }
}

void MutateJson(Json& root, std::mt19937& random,
                absl::FunctionRef<void(std::string&)> mutate_bytes) {
  static const Json edges = ParseJson(kEdges, "edges").value();
  Json& value = PickValue(root, random);
  const auto choice = random() % 8;
  if (choice == 0) {
    value = Json(PickValue(root, random));
  } else if (choice > 2 && value.is_string()) {
    mutate_bytes(value.get_ref<std::string&>());
  } else if (choice > 2 && value.is_structured() && !value.empty()) {
    MutateMembers(value, random, mutate_bytes);
  } else if (choice > 4 && value.is_number_integer()) {
    const int64_t number = value.get<int32_t>();
    value = std::vector{number + 1, number - 1, number * 2, number / 2}[random() % 4];
  } else {
    value = edges[random() % edges.size()];
  }
}

}  // namespace

void Mutate(std::string& input, std::mt19937& random,
            absl::FunctionRef<void(std::string& bytes)> mutate_bytes) {
  absl::StatusOr<Json> json = ParseJson(input, "input");
  if (!json.ok() || !json->is_object() || random() % 8 == 0) return mutate_bytes(input);
  MutateJson(*json, random, mutate_bytes);
  input = DumpJson(*json);
}

}  // namespace baton
