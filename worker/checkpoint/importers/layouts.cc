#include "worker/checkpoint/importers/layouts.h"

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include "pcre2.h"

namespace baton {
namespace {

bool IsSupportedGroupSize(int size) { return size > 0 && size <= kMaxConfigSize && size % 32 == 0; }

ScaleType ScaleTypeOf(const StoredTensor& tensor) {
  if (tensor.dtype == "F32") return ScaleType::kF32;
  if (tensor.dtype == "F16") return ScaleType::kF16;
  if (tensor.dtype == "BF16") return ScaleType::kBF16;
  return tensor.dtype == "F8_E4M3" ? ScaleType::kE4M3 : ScaleType::kE8M0;
}

absl::StatusOr<const StoredTensor*> TakeScaleTensor(ModuleTensors& tensors, std::string_view suffix,
                                                    const TensorShape& shape,
                                                    const Encoding& encoding) {
  if (encoding.scale_type == ScaleType::kE4M3) return tensors.Take(suffix, {"F8_E4M3"}, shape);
  if (encoding.scale_type == ScaleType::kE8M0) {
    return tensors.Take(suffix, {"U8", "F8_E8M0"}, shape);
  }
  if (encoding.codebook == Codebook::kE4M3) {
    return tensors.Take(suffix, {"F32", "F16", "BF16", "F8_E8M0"}, shape);
  }
  return tensors.Take(suffix, {"F32", "F16", "BF16"}, shape);
}

absl::StatusOr<const StoredTensor*> TakeRowMajorCodes(ModuleTensors& tensors,
                                                      std::string_view suffix,
                                                      const Encoding& encoding) {
  const int64_t row_bytes = int64_t{tensors.cols()} * encoding.bits / 8;
  if (encoding.codebook == Codebook::kInteger) {
    return tensors.Take(suffix, {"I32"}, {tensors.rows(), row_bytes / 4});
  }
  if (encoding.codebook == Codebook::kE2M1) {
    return tensors.Take(suffix, {"U8"}, {tensors.rows(), row_bytes});
  }
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* codes,
                        tensors.Take(suffix, {"F8_E4M3"}, {tensors.rows(), row_bytes}));
  ABSL_RETURN_IF_ERROR(CheckFinite(*codes));
  return codes;
}

}  // namespace

absl::StatusOr<int> GetGroupSize(const Config& config, std::string_view key, int fallback) {
  ABSL_ASSIGN_OR_RETURN(const int size, config.Get<int>(key, fallback));
  if (size == -1) return 0;
  if (!IsSupportedGroupSize(size)) return config.Unsupported(key, "use a multiple of 32, or -1");
  return size;
}

absl::Status GetBlockShape(const Config& config, std::string_view key, Scheme& scheme) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<int> block, config.GetList<int>(key));
  if (block.size() != 2 || block[0] < 1 || block[0] > kMaxConfigSize ||
      !IsSupportedGroupSize(block[1])) {
    return config.Unsupported(key, "use [rows, columns], with a multiple of 32 columns");
  }
  scheme.rows_per_scale = block[0];
  scheme.encoding.group_size = block[1];
  return absl::OkStatus();
}

absl::StatusOr<bool> MatchesPattern(const Config& config, std::string_view key,
                                    std::string_view pattern, std::string_view module) {
  const auto text = [](std::string_view view) { return reinterpret_cast<PCRE2_SPTR>(view.data()); };
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code(
      pcre2_compile(text(pattern), pattern.size(), PCRE2_ANCHORED, &error, &error_offset, nullptr),
      pcre2_code_free);
  if (code != nullptr) {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const int result =
        pcre2_match(code.get(), text(module), module.size(), 0, 0, match.get(), nullptr);
    if (result >= 0 || result == PCRE2_ERROR_NOMATCH) return result >= 0;
  }
  return config.Invalid(key, absl::StrCat("has a bad regular expression: ", pattern));
}

absl::Status TakeScales(ModuleTensors& tensors, std::string_view suffix, const TensorShape& shape,
                        PackedTensors& packed) {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* scales,
                        TakeScaleTensor(tensors, suffix, shape, packed.encoding));
  ABSL_RETURN_IF_ERROR(CheckFinite(*scales));
  packed.scales.data = scales->bytes.data();
  packed.scales.type = ScaleTypeOf(*scales);
  if (packed.scales.type == ScaleType::kE4M3 && AnyElementHasBits(*scales, 1, 0x80)) {
    return tensors.Invalid(suffix,
                           "has a negative scale, so it is not NVFP4; IF4 is not supported");
  }
  // FP8 has so few scales that they may as well be floats, whatever the file has.
  if (packed.encoding.codebook == Codebook::kInteger) {
    packed.encoding.scale_type = packed.scales.type;
  }
  return absl::OkStatus();
}

absl::StatusOr<PackedTensors> TakeRowMajor(ModuleTensors& tensors, const Scheme& scheme,
                                           std::string_view codes_suffix,
                                           std::string_view scales_suffix) {
  PackedTensors packed = {
      .encoding = scheme.encoding, .rows = tensors.rows(), .cols = tensors.cols()};
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* codes,
                        TakeRowMajorCodes(tensors, codes_suffix, scheme.encoding));
  packed.codes = {.data = codes->bytes.data(),
                  .stride_bytes = int64_t{packed.cols} * scheme.encoding.bits / 8};

  const int rows_per_scale = scheme.rows_per_scale == 0 ? packed.rows : scheme.rows_per_scale;
  const int groups = scheme.encoding.NumGroups(packed.cols);
  packed.scales = {.rows_per_scale = rows_per_scale, .row_stride = groups};
  ABSL_RETURN_IF_ERROR(
      TakeScales(tensors, scales_suffix, {CeilDiv(packed.rows, rows_per_scale), groups}, packed));
  return packed;
}

absl::StatusOr<PackedTensors> TakeTransposed(ModuleTensors& tensors, const Scheme& scheme,
                                             CodeOrder order) {
  const int rows = tensors.rows();
  const int cols = tensors.cols();
  const int per_word = 32 / scheme.encoding.bits;
  if (rows % per_word != 0) {
    return tensors.Invalid(
        "qweight", absl::StrCat("has ", rows, " outputs, which is not a multiple of ", per_word));
  }
  PackedTensors packed = {.encoding = scheme.encoding, .rows = rows, .cols = cols};
  const TensorShape shape = order == CodeOrder::kAwq ? TensorShape{cols, rows / per_word}
                                                     : TensorShape{cols / per_word, rows};
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* codes, tensors.Take("qweight", {"I32"}, shape));
  packed.codes = {.data = codes->bytes.data(), .order = order, .stride_bytes = shape[1] * 4};

  const int groups = scheme.encoding.NumGroups(cols);
  packed.scales = {.row_stride = 1, .group_stride = rows};
  ABSL_RETURN_IF_ERROR(TakeScales(tensors, "scales", {groups, rows}, packed));
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* zeros,
                        tensors.Take("qzeros", {"I32"}, {groups, rows / per_word}));
  packed.zero_points = {
      .data = zeros->bytes.data(), .row_stride = 1, .group_stride = rows / per_word};
  return packed;
}

}  // namespace baton
