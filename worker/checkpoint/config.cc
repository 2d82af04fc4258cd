#include "worker/checkpoint/config.h"

#include <cmath>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "worker/checkpoint/files.h"
#include "worker/checkpoint/gguf/model_config.h"

namespace baton {
namespace {

// For a path that has no config.json and is no GGUF file.
absl::Status NotAModel(const std::filesystem::path& path) {
  std::string_view advice = "name the folder that holds config.json, or a GGUF file";
  if (EntryExists(path / "adapter_config.json")) {
    advice = "it is an adapter, so name its base model and add --lora-modules NAME=FOLDER";
  } else if (EntryExists(path / "snapshots")) {
    advice = "it is part of a Hugging Face cache, so write owner/name or a folder in its snapshots";
  }
  return absl::NotFoundError(absl::StrCat(path.string(), " is not a model: ", advice));
}

}  // namespace

absl::StatusOr<Config> Config::Read(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  return Parse(file.contents(), path.string());
}

absl::StatusOr<Config> Config::ReadOptional(const std::filesystem::path& path) {
  return EntryExists(path) ? Read(path) : Parse("{}", path.string());
}

absl::StatusOr<Config> Config::Parse(std::string_view text, std::string_view file_name) {
  ABSL_ASSIGN_OR_RETURN(Json object, ParseJson(text, file_name));
  if (!object.is_object()) {
    return absl::InvalidArgumentError(absl::StrCat(file_name, " must hold a JSON object"));
  }
  return FromObject(std::move(object), file_name);
}

Config Config::FromObject(Json object, std::string_view file_name) {
  return {std::move(object), absl::StrCat(file_name, ": ")};
}

absl::StatusOr<int> Config::GetSize(std::string_view key, std::optional<int> fallback,
                                    int max) const {
  ABSL_ASSIGN_OR_RETURN(const int64_t size, Get<int64_t>(key, fallback));
  if (size < 1 || size > max) {
    return Invalid(key, absl::StrCat("must be from 1 to ", max, ", not ", size));
  }
  return static_cast<int>(size);
}

absl::StatusOr<double> Config::GetPositive(std::string_view key,
                                           std::optional<double> fallback) const {
  ABSL_ASSIGN_OR_RETURN(const double number, Get<double>(key, fallback));
  if (number <= 0 || !std::isnormal(static_cast<float>(number))) {
    return Invalid(key, absl::StrCat("must be above 0 and fit a float, not ", number));
  }
  return number;
}

absl::StatusOr<Config> Config::GetSection(std::string_view key) const {
  const Json* section = FindMember(object_, key);
  if (section != nullptr && !section->is_object()) return Invalid(key, "must be an object");
  return Config(section != nullptr ? *section : Json::object(), absl::StrCat(Describe(key), "."));
}

absl::Status Config::Invalid(std::string_view key, std::string_view problem) const {
  return absl::InvalidArgumentError(absl::StrCat(Describe(key), " ", problem));
}

absl::Status Config::Unsupported(std::string_view key, std::string_view advice) const {
  std::string subject = Describe(key);
  // An object can be pages long.
  if (const Json* value = FindMember(object_, key); value != nullptr && !value->is_object()) {
    absl::StrAppend(&subject, " ", DumpJson(*value));
  }
  return absl::UnimplementedError(absl::StrCat(subject, " is not supported; ", advice));
}

std::string Config::Describe(std::string_view key) const { return absl::StrCat(location_, key); }

std::vector<const Json*> Config::Items(std::string_view key) const {
  const Json* value = FindMember(object_, key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const Json*> items;
  for (const Json& item : *value) items.push_back(&item);
  return items;
}

absl::StatusOr<Config> ReadModelConfig(const std::filesystem::path& model) {
  if (IsGgufPath(model)) {
    ABSL_ASSIGN_OR_RETURN(const GgufModel gguf, GgufModel::Open(model));
    return MakeGgufConfig(gguf);
  }
  if (EntryExists(model) && !EntryExists(model / "config.json")) return NotAModel(model);
  ABSL_RETURN_IF_ERROR(RequireFolder(model));
  return Config::Read(model / "config.json");
}

}  // namespace baton
