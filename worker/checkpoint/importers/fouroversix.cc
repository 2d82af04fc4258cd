// Four Over Six: ordinary NVFP4 or MXFP4, padded and tiled as Blackwell's kernels want it.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/checkpoint/importers/importer.h"
#include "worker/checkpoint/importers/layouts.h"

namespace baton {
namespace {

// An override replaces the whole configuration, not just the fields that it has.
absl::StatusOr<Config> ConfigOf(const Config& config, std::string_view module) {
  ABSL_ASSIGN_OR_RETURN(const Config overrides, config.GetSection("module_config_overrides"));
  if (!overrides.Has(module)) return config;
  return overrides.GetSection(module);
}

// The value that stands for the matrix's largest magnitude. No tensor records it.
absl::StatusOr<float> LargestValue(const Config& config) {
  const char* key = config.Has("weight_scale_rule") ? "weight_scale_rule" : "scale_rule";
  ABSL_ASSIGN_OR_RETURN(const std::string rule, config.Get<std::string>(key, "mse"));
  if (rule == "static_6") return 6.0F * 448;
  if (rule == "static_4") return 4.0F * 448;
  if (rule == "mse" || rule == "mae" || rule == "abs_max") return 6.0F * 256;
  return config.Unsupported(key, "use mse, mae, abs_max, static_4 or static_6");
}

class FourOverSix final : public PackedImporter {
 public:
  absl::StatusOr<std::optional<Scheme>> SchemeOf(const Config& whole,
                                                 const ModuleName& module) const override {
    ABSL_ASSIGN_OR_RETURN(const Config config, ConfigOf(whole, module.name));
    ABSL_RETURN_IF_ERROR(LargestValue(config).status());
    ABSL_ASSIGN_OR_RETURN(const std::string rounding,
                          config.Get<std::string>("weight_round_style", "nearest"));
    if (rounding != "nearest" && rounding != "stochastic") {
      return config.Unsupported("weight_round_style", "use nearest or stochastic");
    }
    const char* key = config.Has("weight_dtype") ? "weight_dtype" : "dtype";
    ABSL_ASSIGN_OR_RETURN(const std::string type, config.Get<std::string>(key, "nvfp4"));
    if (type == "nvfp4") return Scheme{.encoding = kNvfp4Encoding};
    if (type == "mxfp4") return Scheme{.encoding = kMxfp4Encoding};
    return config.Unsupported(key, "use nvfp4 or mxfp4");
  }

  absl::StatusOr<PackedTensors> Read(const Config& whole, const Scheme& scheme,
                                     ModuleTensors& tensors) const override {
    PackedTensors packed = {
        .encoding = scheme.encoding, .rows = tensors.rows(), .cols = tensors.cols()};
    const int64_t rows = RoundUp(packed.rows, 128);
    const int64_t cols = RoundUp(packed.cols, 4 * scheme.encoding.group_size);
    const int64_t groups = cols / scheme.encoding.group_size;

    // The shape, the padded shape, and whether the codes are packed and the scales tiled.
    constexpr std::string_view kMetadata = "quantized_weight_metadata";
    ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> metadata, tensors.TakeIntegers(kMetadata, 6));
    const bool tiled = metadata[5] != 0;
    const std::vector<int64_t> expected = {packed.rows, packed.cols, rows, cols, 1, tiled ? 1 : 0};
    if (metadata != expected) {
      return tensors.Invalid(kMetadata, absl::StrCat("is [", absl::StrJoin(metadata, ", "),
                                                     "], but the configuration calls for [",
                                                     absl::StrJoin(expected, ", "), "]"));
    }

    ABSL_ASSIGN_OR_RETURN(const StoredTensor* codes,
                          tensors.Take("quantized_weight_values", {"U8"}, {rows, cols / 2}));
    packed.codes = {.data = codes->bytes.data(), .stride_bytes = cols / 2};
    constexpr std::string_view kScales = "quantized_weight_scale_factors";
    const StoredTensor* scales = tensors.Find(kScales);
    const bool flat = tiled || (scales != nullptr && scales->shape.size() == 1);
    packed.scales = {.row_stride = groups, .tiled = tiled};
    ABSL_RETURN_IF_ERROR(TakeScales(
        tensors, kScales, flat ? TensorShape{rows * groups} : TensorShape{rows, groups}, packed));

    if (scheme.encoding == kMxfp4Encoding) {
      tensors.Skip("quantized_weight_amax");
      return packed;
    }
    ABSL_ASSIGN_OR_RETURN(const Config config, ConfigOf(whole, tensors.module().name));
    ABSL_ASSIGN_OR_RETURN(const float largest_value, LargestValue(config));
    ABSL_ASSIGN_OR_RETURN(const float magnitude, tensors.TakeGlobalScale("quantized_weight_amax"));
    packed.global_scale = magnitude / largest_value;
    return packed;
  }
};

}  // namespace

const Importer& FourOverSixImporter() {
  static constexpr FourOverSix kImporter;
  return kImporter;
}

}  // namespace baton
