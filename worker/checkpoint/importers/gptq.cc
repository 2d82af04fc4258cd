// GPTQ as AutoGPTQ, optimum and GPTQModel write it. Format "gptq" stores each zero point less one,
// and "gptq_v2" stores it as it is.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "worker/checkpoint/importers/importer.h"
#include "worker/checkpoint/importers/layouts.h"

namespace baton {
namespace {

absl::StatusOr<bool> StoresZeroPointsLessOne(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(const bool is_marlin, config.Get<bool>("is_marlin_format", false));
  if (is_marlin) return config.Unsupported("is_marlin_format", "use the gptq format");
  std::string format;
  for (const char* key : {"checkpoint_format", "format"}) {
    if (!config.Has(key)) continue;
    ABSL_ASSIGN_OR_RETURN(std::string value, config.Get<std::string>(key));
    absl::AsciiStrToLower(&value);
    if (value != "gptq" && value != "gptq_v2")
      return config.Unsupported(key, "use gptq or gptq_v2");
    if (!format.empty() && value != format)
      return config.Invalid(key, "contradicts checkpoint_format");
    format = value;
  }
  return format != "gptq_v2";
}

// Applies the fields that `config` has.
absl::Status UpdateScheme(const Config& config, Scheme& scheme) {
  Encoding& encoding = scheme.encoding;
  ABSL_ASSIGN_OR_RETURN(encoding.bits, config.Get<int>("bits", encoding.bits));
  if (encoding.bits != 4 && encoding.bits != 8) return config.Unsupported("bits", "use 4 or 8");
  if (config.Has("group_size")) {
    ABSL_ASSIGN_OR_RETURN(encoding.group_size, GetGroupSize(config, "group_size", -1));
  }
  ABSL_ASSIGN_OR_RETURN(const bool symmetric,
                        config.Get<bool>("sym", encoding.offset == Offset::kNone));
  encoding.offset = symmetric ? Offset::kNone : Offset::kZeroPoint;
  ABSL_ASSIGN_OR_RETURN(scheme.act_order, config.Get<bool>("desc_act", scheme.act_order));
  return absl::OkStatus();
}

absl::StatusOr<bool> WasWrittenByGptqModel(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(const Config meta, config.GetSection("meta"));
  ABSL_ASSIGN_OR_RETURN(const auto producers, meta.GetList<std::string>("quantizer"));
  return std::ranges::any_of(
      producers, [](const std::string& producer) { return producer.starts_with("gptqmodel:"); });
}

template <typename Predicate>
bool AllWords(std::string_view bytes, Predicate predicate) {
  for (size_t i = 0; i < bytes.size(); i += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, &bytes[i], sizeof(word));
    if (!predicate(word)) return false;
  }
  return true;
}

absl::Status ResolveZeroPoints(const Config& config, const ModuleTensors& tensors,
                               PackedTensors& packed) {
  const int bits = packed.encoding.bits;
  const uint32_t ones = bits == 4 ? 0x11111111 : 0x01010101;
  const uint32_t centers = ones << (bits - 1);
  const std::string_view words = tensors.Find("qzeros")->bytes;
  ABSL_ASSIGN_OR_RETURN(const bool less_one, StoresZeroPointsLessOne(config));
  const uint32_t addend = less_one ? ones : 0;
  packed.zero_points.word_addend = addend;

  if (packed.encoding.offset == Offset::kNone) {
    if (AllWords(words, [&](uint32_t word) { return word + addend == centers; })) {
      return absl::OkStatus();
    }
    return tensors.Invalid("qzeros", absl::StrCat("does not hold the zero points of a symmetric ",
                                                  less_one ? "gptq" : "gptq_v2",
                                                  " checkpoint; check sym and checkpoint_format"));
  }
  // GPTQModel subtracts from the whole word, so that a zero point of 0 borrows from the next one.
  // Its forerunners overwrite the rest of the word instead, and disagree on how to read that.
  ABSL_ASSIGN_OR_RETURN(const bool borrows, WasWrittenByGptqModel(config));
  const auto has_no_full_field = [&](uint32_t word) {
    return ((~word - ones) & word & centers) == 0;
  };
  if (less_one && !borrows && !AllWords(words, has_no_full_field)) {
    return tensors.Invalid("qzeros",
                           "has a zero point of 0, which only GPTQModel stores without loss; "
                           "quantize the model again with it");
  }
  return absl::OkStatus();
}

class Gptq final : public PackedImporter {
 public:
  absl::Status Check(const Config& config) const override {
    for (const char* key : {"rotation", "adapter"}) {
      if (config.Has(key)) return config.Unsupported(key, "quantize the model without it");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Scheme>> SchemeOf(const Config& config,
                                                 const ModuleName& module) const override {
    ABSL_RETURN_IF_ERROR(StoresZeroPointsLessOne(config).status());
    Scheme scheme = {.encoding = {.group_size = 128}};
    ABSL_RETURN_IF_ERROR(UpdateScheme(config, scheme));

    // The first pattern that matches excludes the module, or changes some of its fields.
    ABSL_ASSIGN_OR_RETURN(const Config dynamic, config.GetSection("dynamic"));
    for (const auto& [rule, value] : dynamic.object().get_ref<const Json::object_t&>()) {
      std::string_view pattern = rule;
      const bool excludes = absl::ConsumePrefix(&pattern, "-:");
      absl::ConsumePrefix(&pattern, "+:");
      ABSL_ASSIGN_OR_RETURN(const bool matches,
                            MatchesPattern(config, "dynamic", pattern, module.name));
      if (!matches) continue;
      if (excludes) return std::nullopt;
      ABSL_ASSIGN_OR_RETURN(const Config changes, dynamic.GetSection(rule));
      ABSL_RETURN_IF_ERROR(UpdateScheme(changes, scheme));
      break;
    }
    return scheme;
  }

  absl::StatusOr<PackedTensors> Read(const Config& config, const Scheme& scheme,
                                     ModuleTensors& tensors) const override {
    ABSL_ASSIGN_OR_RETURN(PackedTensors packed, TakeTransposed(tensors, scheme, CodeOrder::kGptq));
    ABSL_RETURN_IF_ERROR(ResolveZeroPoints(config, tensors, packed));
    if (scheme.act_order || tensors.Find("g_idx") != nullptr) {
      ABSL_ASSIGN_OR_RETURN(packed.column_order,
                            tensors.TakeColumnOrder("g_idx", scheme.encoding.group_size));
    }
    return packed;
  }
};

}  // namespace

const Importer& GptqImporter() {
  static constexpr Gptq kImporter;
  return kImporter;
}

}  // namespace baton
