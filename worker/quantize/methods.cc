#include "worker/quantize/methods.h"

namespace baton {
namespace {

using enum Algorithm;
using enum NumberFormat;

constexpr Method kMethods[] = {
    {"awq", kAwq, kInt4, 128},
    {"rtn", kNearest, kInt4, 128},
    {"nvfp4", kNearest, kNvfp4, kNvfp4GroupSize},
    {"awq-nvfp4", kAwq, kNvfp4, kNvfp4GroupSize},
    {"mxfp4", kNearest, kMxfp4, 32},
    {"fp8", kNearest, kFp8},
    {"e8p", kE8p},
};

Json Floats(int bits, std::string_view strategy, bool dynamic) {
  return {{"type", "float"},
          {"num_bits", bits},
          {"strategy", strategy},
          {"symmetric", true},
          {"dynamic", dynamic}};
}

Json DescribeCompressedTensors(const Method& method, const std::vector<std::string>& plain) {
  Json group = {{"targets", Json::array({"Linear"})}};
  if (method.format == kFp8) {
    group["format"] = "float-quantized";
    group["weights"] = Floats(8, "channel", /*dynamic=*/false);
    group["input_activations"] = Floats(8, "token", /*dynamic=*/true);
  } else {
    const bool is_nvfp4 = method.format == kNvfp4;
    group["format"] = is_nvfp4 ? "nvfp4-pack-quantized" : "mxfp4-pack-quantized";
    group["weights"] = Floats(4, is_nvfp4 ? "tensor_group" : "group", /*dynamic=*/false);
    group["weights"]["group_size"] = method.group_size;
    group["weights"]["scale_dtype"] = is_nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8";
    group["input_activations"] = nullptr;
  }
  return {{"quant_method", "compressed-tensors"},
          {"format", group["format"]},
          {"quantization_status", "compressed"},
          {"config_groups", Json::object({{"group_0", group}})},
          {"ignore", plain}};
}

}  // namespace

std::span<const Method> Methods() { return kMethods; }

Json DescribeQuantization(const Method& method, int group_size,
                          const std::vector<std::string>& plain) {
  if (method.algorithm == kE8p) {
    return {
        {"quant_method", "QUiP"},     {"codebook", "E8P12"},  {"codesz", 8},
        {"idx_dtype", "torch.int16"}, {"use_rand", true},     {"rescale_WH", false},
        {"merge_suv", false},         {"per_channel", false}, {"modules_to_not_convert", plain}};
  }
  if (method.format != kInt4) return DescribeCompressedTensors(method, plain);
  return {{"quant_method", "awq"}, {"bits", 4},         {"group_size", group_size},
          {"zero_point", true},    {"version", "gemm"}, {"modules_to_not_convert", plain}};
}

}  // namespace baton
