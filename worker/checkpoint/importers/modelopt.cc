// The checkpoints of NVIDIA's Model Optimizer: NVFP4, FP8, or a choice of them for each module.

#include <string>

#include "absl/status/status_macros.h"
#include "worker/checkpoint/importers/importer.h"
#include "worker/checkpoint/importers/layouts.h"

namespace baton {
namespace {

absl::StatusOr<Scheme> ReadScheme(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(const std::string algorithm, config.Get<std::string>("quant_algo"));
  if (algorithm == "FP8") return Scheme{.encoding = kFp8Encoding, .rows_per_scale = 0};
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return Scheme{.encoding = kFp8Encoding};
  if (algorithm != "NVFP4" && algorithm != "W4A16_NVFP4") {
    return config.Unsupported("quant_algo",
                              "use NVFP4, W4A16_NVFP4, FP8 or FP8_PER_CHANNEL_PER_TOKEN");
  }
  ABSL_ASSIGN_OR_RETURN(const int group_size, config.Get<int>("group_size", 16));
  if (group_size != 16) return config.Unsupported("group_size", "NVFP4 has 16");
  return Scheme{.encoding = kNvfp4Encoding};
}

class ModelOpt final : public PackedImporter {
 public:
  absl::StatusOr<std::optional<Scheme>> SchemeOf(const Config& config,
                                                 const ModuleName& module) const override {
    ABSL_ASSIGN_OR_RETURN(const std::string algorithm, config.Get<std::string>("quant_algo"));
    if (algorithm != "MIXED_PRECISION") return ReadScheme(config);
    ABSL_ASSIGN_OR_RETURN(const Config layers, config.GetSection("quantized_layers"));
    ABSL_ASSIGN_OR_RETURN(const Config layer, layers.GetSection(module.name));
    if (layer.empty()) return std::nullopt;
    return ReadScheme(layer);
  }

  absl::StatusOr<PackedTensors> Read(const Config& /*config*/, const Scheme& scheme,
                                     ModuleTensors& tensors) const override {
    ABSL_ASSIGN_OR_RETURN(PackedTensors packed,
                          TakeRowMajor(tensors, scheme, "weight", "weight_scale"));
    if (scheme.encoding == kNvfp4Encoding) {
      ABSL_ASSIGN_OR_RETURN(packed.global_scale, tensors.TakeGlobalScale("weight_scale_2"));
    }
    return packed;
  }
};

}  // namespace

const Importer& ModelOptImporter() {
  static constexpr ModelOpt kImporter;
  return kImporter;
}

}  // namespace baton
