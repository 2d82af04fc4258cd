#include "worker/checkpoint/importers/quantization.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace baton {
namespace {

struct Method {
  std::string_view name;  // The value of quant_method.
  const Importer& (*importer)();
  std::string_view codes_suffix;  // Of a weight that is not called "weight".
};

constexpr Method kMethods[] = {
    {"awq", AwqImporter, "qweight"},
    {"compressed-tensors", CompressedTensorsImporter, "weight_packed"},
    {"fouroversix", FourOverSixImporter, "quantized_weight_values"},
    {"fp8", Fp8Importer},
    {"gptq", GptqImporter, "qweight"},
    {"modelopt", ModelOptImporter},
    {"quip", QuipImporter, "Qidxs"},
};

// A configuration, and its method if it does not name one.
struct Source {
  Config config;
  std::optional<std::string> implied_method;
};

// GPTQ's producers write both files, and config.json may lack what says how zero points are stored.
absl::StatusOr<Config> Reconcile(const Config& main, const Config& side,
                                 const std::filesystem::path& folder) {
  Json merged = main.object();
  for (const char* key : {"bits", "group_size", "sym", "checkpoint_format", "format", "meta",
                          "is_marlin_format", "dynamic", "rotation", "adapter"}) {
    const Json* value = FindMember(side.object(), key);
    if (value == nullptr) continue;
    if (!main.Has(key)) {
      merged[key] = *value;
    } else if (!value->is_object() && merged[key] != *value) {
      return side.Invalid(key, "contradicts config.json");
    }
  }
  if (merged.size() == main.object().size()) return main;
  return Config::FromObject(std::move(merged), absl::StrCat((folder / "config.json").string(),
                                                            " with quantize_config.json"));
}

// ModelOpt's older form has the same fields one level down.
absl::StatusOr<Source> ModelOptSource(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(const Config section, config.GetSection("quantization"));
  return Source{section.empty() ? config : section, "modelopt"};
}

absl::StatusOr<Source> FindSource(const std::filesystem::path& folder) {
  ABSL_ASSIGN_OR_RETURN(const Config model, Config::ReadOptional(folder / "config.json"));
  ABSL_ASSIGN_OR_RETURN(Config gptq, Config::ReadOptional(folder / "quantize_config.json"));
  for (const char* key : {"quantization_config", "compression_config"}) {
    ABSL_ASSIGN_OR_RETURN(Config section, model.GetSection(key));
    if (section.empty()) continue;
    if (section.Has("quant_algo") || section.Has("quantization")) return ModelOptSource(section);
    ABSL_ASSIGN_OR_RETURN(Config config, Reconcile(section, gptq, folder));
    return Source{std::move(config)};
  }
  if (!gptq.empty()) return Source{std::move(gptq), "gptq"};
  ABSL_ASSIGN_OR_RETURN(Config old, Config::ReadOptional(folder / "quant_config.json"));
  if (old.Has("w_bit")) return Source{std::move(old), "awq"};
  if (!old.empty()) return Source{std::move(old), "gptq"};
  ABSL_ASSIGN_OR_RETURN(Config quip, Config::ReadOptional(folder / "quantization_config.json"));
  if (quip.Has("codebook")) return Source{std::move(quip), "quip"};
  ABSL_ASSIGN_OR_RETURN(const Config modelopt,
                        Config::ReadOptional(folder / "hf_quant_config.json"));
  return ModelOptSource(modelopt);
}

// Each producer has its own list and its own way of matching it, but all take a run of whole words
// from a module's name. Real weights need none of this, as their tensors show which are plain.
absl::StatusOr<bool> IsListedAsPlain(const Config& config, std::string_view module) {
  for (const char* key :
       {"modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore"}) {
    ABSL_ASSIGN_OR_RETURN(const auto entries, config.GetList<std::string>(key));
    for (const std::string& entry : entries) {
      const std::string_view words = absl::StripSuffix(absl::StripSuffix(entry, "*"), ".");
      if (absl::StrContains(absl::StrCat(".", module, "."), absl::StrCat(".", words, "."))) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<std::optional<Quantization>> Quantization::Read(
    const std::filesystem::path& folder) {
  ABSL_ASSIGN_OR_RETURN(Source source, FindSource(folder));
  if (source.config.empty()) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(std::string name,
                        source.config.Get<std::string>("quant_method", source.implied_method));
  absl::AsciiStrToLower(&name);
  const Method* method = std::ranges::find(kMethods, name, &Method::name);
  if (method == std::end(kMethods)) {
    const auto append_name = [](std::string* out, const Method& known) { *out += known.name; };
    return source.config.Unsupported(
        "quant_method",
        absl::StrCat("use GGUF or one of ", absl::StrJoin(kMethods, ", ", append_name)));
  }
  ABSL_RETURN_IF_ERROR(method->importer().Check(source.config));
  return Quantization(std::move(name), method->importer(), std::move(source.config));
}

bool Quantization::IsCalled(std::string_view name) const {
  if (name == "e8p") return method_ == "quip";
  const std::string hyphenated = absl::StrReplaceAll(name, {{"_", "-"}});
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"", "-marlin", "-fp4", "-mixed"},
      [&](std::string_view kernel) { return hyphenated == absl::StrCat(method_, kernel); });
}

std::string Quantization::Describe() const {
  return absl::StrCat(method_, " ", DumpJson(config_.object()));
}

absl::StatusOr<std::optional<Scheme>> Quantization::PredictScheme(const ModuleName& module) const {
  ABSL_ASSIGN_OR_RETURN(const bool is_plain, IsListedAsPlain(config_, module.name));
  if (is_plain) return std::nullopt;
  return importer_->SchemeOf(config_, module);
}

absl::StatusOr<std::shared_ptr<const QuantizedMatrix>> Quantization::Import(
    std::string_view name, ModuleTensors& tensors) const {
  const auto scheme = importer_->SchemeOf(config_, tensors.module());
  if (!scheme.ok()) {
    return absl::Status(scheme.status().code(),
                        absl::StrCat("cannot read tensor ", name, ": ", scheme.status().message()));
  }
  if (!scheme->has_value()) {
    return absl::InvalidArgumentError(
        absl::StrCat("tensor ", name, " is quantized, but the configuration has no scheme for it"));
  }
  if (tensors.cols() % 16 != 0) {
    return absl::UnimplementedError(
        absl::StrCat("tensor ", name, " has ", tensors.cols(),
                     " inputs; a quantized one needs a multiple of 16"));
  }
  return importer_->Import(config_, **scheme, tensors);
}

const StoredTensor* FindWeight(const SafetensorsFolder& files, std::string_view module) {
  for (const Method& method : kMethods) {
    if (method.codes_suffix.empty()) continue;
    if (const auto* codes = files.Find(absl::StrCat(module, ".", method.codes_suffix)))
      return codes;
  }
  return files.Find(absl::StrCat(module, ".weight"));
}

}  // namespace baton
