// The checkpoints of llm-compressor. Each of their config_groups gives a scheme to the modules that
// it targets, so one model can mix several.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "worker/checkpoint/importers/importer.h"
#include "worker/checkpoint/importers/layouts.h"

namespace baton {
namespace {

// The most specific target decides; among patterns, the first in alphabetical order.
enum class Specificity : uint8_t { kName, kPattern, kClass };
using Match = std::pair<Specificity, std::string>;

// The best of the targets that the list `key` has for the module.
absl::StatusOr<std::optional<Match>> FindTarget(const Config& config, std::string_view key,
                                                const ModuleName& module) {
  ABSL_ASSIGN_OR_RETURN(const auto targets, config.GetList<std::string>(key));
  std::optional<Match> best;
  for (const std::string& target : targets) {
    Match match = {Specificity::kName, target};
    if (std::string_view pattern = target; absl::ConsumePrefix(&pattern, "re:")) {
      ABSL_ASSIGN_OR_RETURN(const bool matches, MatchesPattern(config, key, pattern, module.name));
      if (!matches) continue;
      match.first = Specificity::kPattern;
    } else if (target == (module.is_embedding ? "Embedding" : "Linear")) {
      match.first = Specificity::kClass;
    } else if (target != module.name) {
      continue;
    }
    if (!best || match < *best) best = std::move(match);
  }
  return best;
}

absl::StatusOr<std::optional<Config>> FindGroup(const Config& config, const ModuleName& module) {
  ABSL_ASSIGN_OR_RETURN(const auto ignored, FindTarget(config, "ignore", module));
  if (ignored) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(const Config groups, config.GetSection("config_groups"));
  std::optional<Match> best;
  std::optional<Config> best_group;
  for (const auto& [name, value] : groups.object().get_ref<const Json::object_t&>()) {
    ABSL_ASSIGN_OR_RETURN(Config group, groups.GetSection(name));
    ABSL_ASSIGN_OR_RETURN(auto match, FindTarget(group, "targets", module));
    if (match && (!best || *match <= *best)) {
      best = std::move(match);
      best_group = std::move(group);
    }
  }
  return best_group;
}

// Which weights share a scale.
absl::Status ReadStrategy(const Config& weights, Scheme& scheme) {
  ABSL_ASSIGN_OR_RETURN(const std::string strategy, weights.Get<std::string>("strategy"));
  if (strategy == "block") return GetBlockShape(weights, "block_structure", scheme);
  if (strategy == "tensor") {
    scheme.rows_per_scale = 0;
  } else if (strategy == "group") {
    ABSL_ASSIGN_OR_RETURN(scheme.encoding.group_size, GetGroupSize(weights, "group_size", 0));
  } else if (strategy != "channel") {
    return weights.Unsupported("strategy", "use tensor, channel, group or block");
  }
  return absl::OkStatus();
}

absl::StatusOr<Scheme> ReadIntegerScheme(const Config& weights, int bits, bool symmetric) {
  Scheme scheme = {.encoding = {.bits = bits,
                                .scale_type = ScaleType::kBF16,
                                .offset = symmetric ? Offset::kNone : Offset::kZeroPoint}};
  ABSL_RETURN_IF_ERROR(ReadStrategy(weights, scheme));
  // The other kinds of activation order leave no trace in the file.
  const Json* order = FindMember(weights.object(), "actorder");
  scheme.act_order = order != nullptr && (*order == "group" || *order == "dynamic");
  return scheme;
}

absl::StatusOr<Scheme> ReadScheme(const Config& group) {
  ABSL_ASSIGN_OR_RETURN(const Config weights, group.GetSection("weights"));
  ABSL_ASSIGN_OR_RETURN(const int bits, weights.Get<int>("num_bits", 8));
  ABSL_ASSIGN_OR_RETURN(const std::string type, weights.Get<std::string>("type", "int"));
  ABSL_ASSIGN_OR_RETURN(const bool symmetric, weights.Get<bool>("symmetric", true));
  if (bits != 4 && bits != 8) return weights.Unsupported("num_bits", "use 4 or 8");
  if (type == "int") return ReadIntegerScheme(weights, bits, symmetric);
  if (type != "float") return weights.Unsupported("type", "use int or float");
  if (!symmetric) return weights.Unsupported("symmetric", "floats have no zero point");

  if (bits == 4) {
    ABSL_ASSIGN_OR_RETURN(const int group_size, weights.Get<int>("group_size"));
    if (group_size == 16) return Scheme{.encoding = kNvfp4Encoding};
    if (group_size == 32) return Scheme{.encoding = kMxfp4Encoding};
    return weights.Unsupported("group_size", "NVFP4 has 16 and MXFP4 has 32");
  }
  Scheme scheme = {.encoding = kFp8Encoding};
  scheme.encoding.fp8_inputs = group.Has("input_activations");
  ABSL_RETURN_IF_ERROR(ReadStrategy(weights, scheme));
  return scheme;
}

// `config` is a group that names its own format, or else the whole configuration.
absl::Status CheckFormat(const Config& config, const Encoding& encoding) {
  std::string_view expected = "pack-quantized";
  if (encoding.codebook == Codebook::kE4M3) expected = "float-quantized";
  if (encoding == kNvfp4Encoding) expected = "nvfp4-pack-quantized";
  if (encoding == kMxfp4Encoding) expected = "mxfp4-pack-quantized";
  ABSL_ASSIGN_OR_RETURN(const std::string format, config.Get<std::string>("format"));
  if (format == expected || format == "mixed-precision" ||
      (format == "naive-quantized" && encoding.codebook == Codebook::kE4M3)) {
    return absl::OkStatus();
  }
  return config.Unsupported("format", absl::StrCat("such weights must be ", expected));
}

// Older releases do not pack them.
absl::Status ReadZeroPoints(const Encoding& encoding, ModuleTensors& tensors,
                            PackedTensors& packed) {
  constexpr std::string_view kSuffix = "weight_zero_point";
  const StoredTensor* found = tensors.Find(kSuffix);
  const bool is_bytes = found != nullptr && found->dtype == "I8";
  const int groups = encoding.NumGroups(packed.cols);
  const TensorShape shape = {CeilDiv(packed.rows, is_bytes ? 1 : 32 / encoding.bits), groups};
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* zeros, tensors.Take(kSuffix, {"I32", "I8"}, shape));
  const int middle = 1 << (encoding.bits - 1);
  const auto fits = [middle](int8_t zero) { return zero >= -middle && zero < middle; };
  if (is_bytes && !std::ranges::all_of(zeros->bytes, fits)) {
    return tensors.Invalid(kSuffix, absl::StrCat("has a value beyond ", encoding.bits, " bits"));
  }
  packed.zero_points = {
      .data = zeros->bytes.data(), .row_stride = groups, .signed_bytes = is_bytes};
  return absl::OkStatus();
}

absl::Status ReadIntegerExtras(const Scheme& scheme, ModuleTensors& tensors,
                               PackedTensors& packed) {
  ABSL_ASSIGN_OR_RETURN(const auto shape, tensors.TakeIntegers("weight_shape", 2));
  if (shape != TensorShape{packed.rows, packed.cols}) {
    return tensors.Invalid("weight_shape", absl::StrCat("says [", shape[0], ", ", shape[1],
                                                        "], but the configuration calls for [",
                                                        packed.rows, ", ", packed.cols, "]"));
  }
  const Encoding& encoding = scheme.encoding;
  if (encoding.offset == Offset::kZeroPoint) {
    ABSL_RETURN_IF_ERROR(ReadZeroPoints(encoding, tensors, packed));
  }
  if (scheme.act_order || tensors.Find("weight_g_idx") != nullptr) {
    ABSL_ASSIGN_OR_RETURN(packed.column_order,
                          tensors.TakeColumnOrder("weight_g_idx", encoding.group_size));
  }
  return absl::OkStatus();
}

class CompressedTensors final : public PackedImporter {
 public:
  absl::Status Check(const Config& config) const override {
    ABSL_ASSIGN_OR_RETURN(const Config transforms, config.GetSection("transform_config"));
    if (!transforms.empty()) {
      return config.Unsupported("transform_config", "quantize the model without transforms");
    }
    ABSL_ASSIGN_OR_RETURN(const Config sparsity, config.GetSection("sparsity_config"));
    ABSL_ASSIGN_OR_RETURN(const std::string format, sparsity.Get<std::string>("format", "dense"));
    return format == "dense" ? absl::OkStatus() : sparsity.Unsupported("format", "use dense");
  }

  absl::StatusOr<std::optional<Scheme>> SchemeOf(const Config& config,
                                                 const ModuleName& module) const override {
    ABSL_ASSIGN_OR_RETURN(const std::optional<Config> group, FindGroup(config, module));
    if (!group || !group->Has("weights")) return std::nullopt;
    ABSL_ASSIGN_OR_RETURN(const Scheme scheme, ReadScheme(*group));
    ABSL_RETURN_IF_ERROR(CheckFormat(group->Has("format") ? *group : config, scheme.encoding));
    return scheme;
  }

  absl::StatusOr<PackedTensors> Read(const Config& /*config*/, const Scheme& scheme,
                                     ModuleTensors& tensors) const override {
    const Codebook codebook = scheme.encoding.codebook;
    const char* codes = codebook == Codebook::kE4M3 ? "weight" : "weight_packed";
    ABSL_ASSIGN_OR_RETURN(PackedTensors packed,
                          TakeRowMajor(tensors, scheme, codes, "weight_scale"));
    if (codebook == Codebook::kInteger) {
      ABSL_RETURN_IF_ERROR(ReadIntegerExtras(scheme, tensors, packed));
    } else if (scheme.encoding == kNvfp4Encoding) {
      ABSL_ASSIGN_OR_RETURN(const float divisor, tensors.TakeGlobalScale("weight_global_scale"));
      if (!std::isnormal(divisor)) return tensors.Invalid("weight_global_scale", "is zero");
      packed.global_scale = 1 / divisor;
    }
    return packed;
  }
};

}  // namespace

const Importer& CompressedTensorsImporter() {
  static constexpr CompressedTensors kImporter;
  return kImporter;
}

}  // namespace baton
