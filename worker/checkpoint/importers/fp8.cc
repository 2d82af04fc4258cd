// quant_method "fp8": scaled by blocks as DeepSeek and Qwen publish it, or by whole tensors.

#include <string>

#include "absl/status/status_macros.h"
#include "worker/checkpoint/importers/importer.h"
#include "worker/checkpoint/importers/layouts.h"

namespace baton {
namespace {

class Fp8 final : public PackedImporter {
 public:
  absl::StatusOr<std::optional<Scheme>> SchemeOf(const Config& config,
                                                 const ModuleName& /*module*/) const override {
    ABSL_ASSIGN_OR_RETURN(const std::string format, config.Get<std::string>("fmt", "e4m3"));
    if (format != "e4m3") return config.Unsupported("fmt", "use e4m3");
    Scheme scheme = {.encoding = kFp8Encoding, .rows_per_scale = 0};
    if (config.Has("weight_block_size")) {
      ABSL_RETURN_IF_ERROR(GetBlockShape(config, "weight_block_size", scheme));
    }
    return scheme;
  }

  absl::StatusOr<PackedTensors> Read(const Config& /*config*/, const Scheme& scheme,
                                     ModuleTensors& tensors) const override {
    // Despite their names, both multiply the codes.
    const bool has_plain_name = tensors.Find("weight_scale") != nullptr;
    return TakeRowMajor(tensors, scheme, "weight",
                        has_plain_name ? "weight_scale" : "weight_scale_inv");
  }
};

}  // namespace

const Importer& Fp8Importer() {
  static constexpr Fp8 kImporter;
  return kImporter;
}

}  // namespace baton
