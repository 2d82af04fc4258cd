#include "worker/checkpoint/peft_adapter.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "proto/block_hash.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/safetensors.h"

namespace baton {
namespace {

constexpr std::string_view kWeightsFile = "adapter_model.safetensors";

// Those that are read, and those that matter only in training. PEFT gives each new variant of LoRA
// a setting, so any other that is on is refused.
constexpr std::string_view kKnownSettings[] = {"alpha_pattern",
                                               "auto_mapping",
                                               "base_model_name_or_path",
                                               "bias",
                                               "ensure_weight_tying",
                                               "eva_config",
                                               "exclude_modules",
                                               "fan_in_fan_out",
                                               "inference_mode",
                                               "init_lora_weights",
                                               "layers_pattern",
                                               "layers_to_transform",
                                               "lora_alpha",
                                               "lora_dropout",
                                               "megatron_core",
                                               "peft_type",
                                               "peft_version",
                                               "qalora_group_size",
                                               "r",
                                               "rank_pattern",
                                               "revision",
                                               "target_modules",
                                               "task_type",
                                               "use_rslora"};

absl::Status CheckSettings(const Config& config) {
  const auto is_one_of = [&](std::string_view key, const Json& values) {
    const Json* value = FindMember(config.object(), key);
    return value == nullptr || std::find(values.begin(), values.end(), *value) != values.end();
  };
  if (!is_one_of("peft_type", Json::array({"LORA"}))) {
    return config.Unsupported("peft_type", "only LORA is");
  }
  if (!is_one_of("bias", Json::array({"none"}))) {
    return config.Unsupported("bias", "merge the adapter into its model");
  }
  if (!is_one_of("init_lora_weights",
                 Json::array({true, false, "gaussian", "eva", "orthogonal"}))) {
    return config.Unsupported("init_lora_weights",
                              "it changes the base model, so have PEFT convert the adapter");
  }
  for (const auto& [key, value] : config.object().items()) {
    const bool is_off = value == false || value.empty();
    if (is_off || std::ranges::count(kKnownSettings, key) > 0 || key.starts_with("unsloth"))
      continue;
    return config.Unsupported(key, "merge the adapter into its model");
  }
  return absl::OkStatus();
}

// PEFT reads the keys of these as regular expressions, and takes the first that matches the end of
// a module's name. Those that it writes itself are plain names.
absl::StatusOr<double> SettingOf(const Config& config, std::string_view key,
                                 std::string_view patterns_key, std::string_view module) {
  ABSL_ASSIGN_OR_RETURN(const Config patterns, config.GetSection(patterns_key));
  for (const auto& [pattern, value] : patterns.object().items()) {
    std::string_view name = pattern;
    const bool is_whole = absl::ConsumePrefix(&name, "^");
    if (!std::ranges::all_of(
            name, [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '.'; })) {
      return patterns.Invalid(pattern, "is a regular expression, which is not supported");
    }
    if (module == name || (!is_whole && module.ends_with(absl::StrCat(".", name)))) {
      return patterns.Get<double>(pattern);
    }
  }
  constexpr double kPeftDefault = 8;
  return config.Get<double>(key, kPeftDefault);
}

absl::Status TensorError(std::string_view name, std::string_view complaint) {
  return absl::InvalidArgumentError(absl::StrCat(kWeightsFile, ": ", name, " ", complaint));
}

absl::Status AddTensor(const StoredTensor& tensor, PeftAdapter& adapter) {
  const std::string plain_name = absl::StrReplaceAll(tensor.name, {{".default.weight", ".weight"}});
  std::string_view name = absl::StripPrefix(plain_name, "base_model.model.");
  const bool is_a = absl::ConsumeSuffix(&name, ".lora_A.weight");
  if (!is_a && !absl::ConsumeSuffix(&name, ".lora_B.weight")) {
    return TensorError(tensor.name,
                       "is not supported: only lora_A and lora_B of linear layers are");
  }
  const std::optional<DType> dtype = PlainType(tensor);
  const auto is_sane = [](int64_t size) { return size > 0 && size <= kMaxConfigSize; };
  if (!dtype.has_value() || tensor.shape.size() != 2 ||
      !std::ranges::all_of(tensor.shape, is_sane)) {
    return TensorError(tensor.name, "is not a matrix of float32, float16 or bfloat16");
  }
  PeftAdapter::Module& module = adapter.modules[std::string(name)];
  WeightPart& part = is_a ? module.a : module.b;
  if (part.data != nullptr) return TensorError(tensor.name, "is there twice, under two names");
  part = {.data = tensor.bytes.data(),
          .dtype = *dtype,
          .rows = static_cast<int>(tensor.shape[0]),
          .row_stride = tensor.shape[1]};
  if (is_a) module.inputs = static_cast<int>(tensor.shape[1]);
  return absl::OkStatus();
}

absl::Status SetScale(const Config& config, const std::string& name, PeftAdapter::Module& module) {
  if (module.a.data == nullptr || module.b.data == nullptr) {
    return TensorError(name, module.a.data == nullptr ? "has no lora_A" : "has no lora_B");
  }
  ABSL_ASSIGN_OR_RETURN(const double rank, SettingOf(config, "r", "rank_pattern", name));
  ABSL_ASSIGN_OR_RETURN(const double alpha, SettingOf(config, "lora_alpha", "alpha_pattern", name));
  ABSL_ASSIGN_OR_RETURN(const bool is_stabilized, config.Get<bool>("use_rslora", false));
  if (module.a.rows != rank || module.b.row_stride != rank) {
    return TensorError(
        name, absl::StrCat("has a lora_A of rank ", module.a.rows, " and a lora_B of rank ",
                           module.b.row_stride, ", but adapter_config.json says ", rank));
  }
  module.scale = static_cast<float>(alpha / (is_stabilized ? std::sqrt(rank) : rank));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PeftAdapter> ReadPeftAdapter(const std::filesystem::path& folder) {
  ABSL_RETURN_IF_ERROR(RequireFolder(folder));
  ABSL_ASSIGN_OR_RETURN(const Config config, Config::Read(folder / "adapter_config.json"));
  ABSL_RETURN_IF_ERROR(CheckSettings(config));
  if (!EntryExists(folder / kWeightsFile) && EntryExists(folder / "adapter_model.bin")) {
    return absl::InvalidArgumentError(absl::StrCat(
        "adapter_model.bin is a pickle, which is not read; save the adapter as ", kWeightsFile));
  }
  ABSL_ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(folder / kWeightsFile));
  PeftAdapter adapter = {.file = std::move(file)};
  ABSL_ASSIGN_OR_RETURN(const std::vector<StoredTensor> tensors,
                        ParseSafetensors(adapter.file.contents(), kWeightsFile));
  if (tensors.empty()) return absl::InvalidArgumentError(absl::StrCat(kWeightsFile, " is empty"));
  for (const StoredTensor& tensor : tensors) ABSL_RETURN_IF_ERROR(AddTensor(tensor, adapter));

  std::string summary = ToHex(ContentHash(adapter.file.contents()));
  for (auto& [name, module] : adapter.modules) {
    ABSL_RETURN_IF_ERROR(SetScale(config, name, module));
    absl::StrAppendFormat(&summary, " %a", module.scale);
  }
  adapter.digest = ToHex(ContentHash(summary));
  return adapter;
}

}  // namespace baton
