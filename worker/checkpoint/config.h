// Typed access to config.json and its like. Errors name the file and the field, and a field that is
// null counts as unset. Immutable; safe from any thread.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "proto/json.h"

namespace baton {

// The largest width, count or length. A few of them can be added up in an int.
inline constexpr int kMaxConfigSize = 1 << 24;

// Set in a config that was made from a GGUF file, whose converter has already added 1 to Gemma's
// gains and sorted the rows of GPT-NeoX's attention.
inline constexpr std::string_view kFromGgufKey = "converted_to_gguf";

class Config {
 public:
  static absl::StatusOr<Config> Read(const std::filesystem::path& path);
  // An absent file reads as one with no fields.
  static absl::StatusOr<Config> ReadOptional(const std::filesystem::path& path);
  static absl::StatusOr<Config> Parse(std::string_view text, std::string_view file_name);
  static Config FromObject(Json object, std::string_view file_name);

  bool empty() const { return object_.empty(); }
  const Json& object() const { return object_; }
  bool Has(std::string_view key) const { return FindMember(object_, key) != nullptr; }
  // For the few fields where transformers tells null ("none") from absent ("the default").
  bool IsNull(std::string_view key) const { return object_.contains(key) && !Has(key); }

  // T is any type that JsonAs knows. Without a fallback, the field is required.
  template <typename T>
  absl::StatusOr<T> Get(std::string_view key, std::optional<T> fallback = std::nullopt) const {
    if (const Json* value = FindMember(object_, key)) return JsonAs<T>(*value, Describe(key));
    if (fallback.has_value()) return *std::move(fallback);
    return Invalid(key, "is missing");
  }

  // A lone value reads as a list of one, and an unset field as an empty list.
  template <typename T>
  absl::StatusOr<std::vector<T>> GetList(std::string_view key) const {
    std::vector<T> list;
    for (const Json* item : Items(key)) {
      ABSL_ASSIGN_OR_RETURN(list.emplace_back(), JsonAs<T>(*item, Describe(key)));
    }
    return list;
  }

  // An integer from 1 to `max`.
  absl::StatusOr<int> GetSize(std::string_view key, std::optional<int> fallback = std::nullopt,
                              int max = kMaxConfigSize) const;
  // A number that is above zero and finite, also as a float.
  absl::StatusOr<double> GetPositive(std::string_view key,
                                     std::optional<double> fallback = std::nullopt) const;
  // A nested object; one with no fields if it is unset.
  absl::StatusOr<Config> GetSection(std::string_view key) const;

  // "FILE: KEY PROBLEM"
  absl::Status Invalid(std::string_view key, std::string_view problem) const;
  // "FILE: KEY VALUE is not supported; ADVICE"
  absl::Status Unsupported(std::string_view key, std::string_view advice) const;

 private:
  Config(Json object, std::string location)
      : object_(std::move(object)), location_(std::move(location)) {}

  std::string Describe(std::string_view key) const;
  std::vector<const Json*> Items(std::string_view key) const;

  Json object_;
  std::string location_;  // Goes before a key, such as "config.json: rope_scaling.".
};

// The config.json of a model's folder, or the equivalent of one from a GGUF file's metadata.
absl::StatusOr<Config> ReadModelConfig(const std::filesystem::path& model);

}  // namespace baton
