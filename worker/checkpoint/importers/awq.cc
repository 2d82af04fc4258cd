// AutoAWQ's GEMM layout. The activation scales are already folded into the neighbouring weights.

#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "worker/checkpoint/importers/importer.h"
#include "worker/checkpoint/importers/layouts.h"

namespace baton {
namespace {

class Awq final : public PackedImporter {
 public:
  absl::StatusOr<std::optional<Scheme>> SchemeOf(const Config& config,
                                                 const ModuleName& /*module*/) const override {
    for (const char* key : {"version", "format", "checkpoint_format"}) {
      ABSL_ASSIGN_OR_RETURN(const std::string layout, config.Get<std::string>(key, "gemm"));
      if (!absl::EqualsIgnoreCase(layout, "gemm")) return config.Unsupported(key, "use gemm");
    }
    ABSL_ASSIGN_OR_RETURN(const bool has_zero_points, config.Get<bool>("zero_point", true));
    if (!has_zero_points) return config.Unsupported("zero_point", "use true");

    // The first releases had other names.
    const char* bits_key = config.Has("w_bit") ? "w_bit" : "bits";
    const char* group_key = config.Has("q_group_size") ? "q_group_size" : "group_size";
    ABSL_ASSIGN_OR_RETURN(const int bits, config.Get<int>(bits_key, 4));
    if (bits != 4) return config.Unsupported(bits_key, "use 4");
    Scheme scheme = {.encoding = {.offset = Offset::kZeroPoint}};
    ABSL_ASSIGN_OR_RETURN(scheme.encoding.group_size, GetGroupSize(config, group_key, 128));
    return scheme;
  }

  absl::StatusOr<PackedTensors> Read(const Config& /*config*/, const Scheme& scheme,
                                     ModuleTensors& tensors) const override {
    return TakeTransposed(tensors, scheme, CodeOrder::kAwq);
  }
};

}  // namespace

const Importer& AwqImporter() {
  static constexpr Awq kImporter;
  return kImporter;
}

}  // namespace baton
