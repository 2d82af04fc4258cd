#include "kernels/formats/named_encodings.h"

#include <algorithm>

#include "kernels/formats/e8p_matrix.h"

namespace baton {
namespace {

using enum Codebook;
using enum MatrixRole;

constexpr NamedEncoding kEncodings[] = {
    {"awq", {kInteger, 4, 128, ScaleType::kF16, Offset::kZeroPoint}},
    {"gptq", {kInteger, 4, 128, ScaleType::kF16}},
    {"gptq8", {kInteger, 8, 128, ScaleType::kF16}},
    {"w4a16", {kInteger, 4, 128, ScaleType::kBF16}},
    {"w8a16", {kInteger, 8, 0, ScaleType::kBF16}},
    {"fp8", kFp8Encoding},
    {"fp8_block", {kE4M3, 8, 128, ScaleType::kF32, Offset::kNone, true}},
    {"nvfp4", kNvfp4Encoding},
    {"mxfp4", kMxfp4Encoding},
    {"q4_0", {kInteger, 4, 32, ScaleType::kF16}},
    {"q4_1", {kInteger, 4, 32, ScaleType::kF16, Offset::kMin}},
    {"q5_0", {kInteger, 5, 32, ScaleType::kF16}},
    {"q5_1", {kInteger, 5, 32, ScaleType::kF16, Offset::kMin}},
    {"q8_0", {kInteger, 8, 32, ScaleType::kF16}},
    {"q2_k", {kInteger, 2, 16, ScaleType::kNested, Offset::kMin}},
    {"q3_k", {kInteger, 3, 16, ScaleType::kNested}},
    {"q4_k", {kInteger, 4, 32, ScaleType::kNested, Offset::kMin}},
    {"q5_k", {kInteger, 5, 32, ScaleType::kNested, Offset::kMin}},
    {"q6_k", {kInteger, 6, 16, ScaleType::kNested}},
    {"iq4_nl", {kIq4, 4, 32, ScaleType::kF16}},
    {"iq4_xs", {kIq4, 4, 32, ScaleType::kNested}},
};

// A mix's name is that of its main encoding, and a size.
constexpr std::string_view kMixes[] = {"q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s",
                                       "q4_k_m", "q5_k_s", "q5_k_m"};

// It is not among the encodings above, since its matrices cannot be unpacked.
constexpr std::string_view kE8pName = "e8p";

bool IsGguf(std::string_view name) { return name.starts_with("q") || name.starts_with("iq"); }

// The first and last eighth of the layers, and every third one between.
bool IsSensitiveLayer(const MatrixPlace& place) {
  const int eighth = place.num_layers / 8;
  return place.layer < eighth || place.layer >= 7 * place.num_layers / 8 ||
         (place.layer - eighth) % 3 == 2;
}

// The wider encoding that a mix gives a layer's matrix, if any.
std::optional<std::string_view> Upgrade(std::string_view mix, const MatrixPlace& place) {
  const MatrixRole role = place.role;
  if (role == kOther || role == kEmbedding) return std::nullopt;
  if (mix == "q3_k_l") return "q5_k";
  if (mix == "q3_k_m") {
    const bool early = (role == kValue && place.layer < 2) ||
                       (role == kDown && place.layer < place.num_layers / 16);
    return early ? "q5_k" : "q4_k";
  }
  if (mix == "q4_k_s" && ((role == kValue && place.layer < 4) ||
                          (role == kDown && place.layer < place.num_layers / 8))) {
    return "q5_k";
  }
  if ((mix == "q4_k_m" || mix == "q5_k_m") && role != kAttentionOutput && IsSensitiveLayer(place)) {
    return "q6_k";
  }
  return std::nullopt;
}

std::string_view ChooseGgufType(std::string_view name, const MatrixPlace& place) {
  if (place.role == kHead) return name == "q8_0" ? name : "q6_k";
  if (std::ranges::find(kMixes, name) == std::end(kMixes)) return name;
  const std::string_view type = Upgrade(name, place).value_or(name.substr(0, name.rfind('_')));
  // In the 70B models eight query heads share a value head, so its bits are cheap.
  const bool cheap = place.role == kValue && place.num_layers == 80;
  return cheap && (type == "q3_k" || type == "q4_k") ? "q5_k" : type;
}

// What stands in for a type with nested scales where its blocks do not divide a row.
std::string_view WithoutNesting(std::string_view type) {
  if (type == "q4_k") return "q5_0";
  if (type == "q5_k") return "q5_1";
  if (type == "q6_k") return "q8_0";
  return type == "q2_k" || type == "q3_k" || type == "iq4_xs" ? "iq4_nl" : type;
}

}  // namespace

std::span<const NamedEncoding> NamedEncodings() { return kEncodings; }

std::optional<Encoding> FindEncoding(std::string_view name) {
  if (name == kE8pName) return kE8pEncoding;
  const auto* found = std::ranges::find(kEncodings, name, &NamedEncoding::name);
  if (found == std::end(kEncodings)) return std::nullopt;
  return found->encoding;
}

std::vector<std::string_view> QuantizationNames() {
  std::vector<std::string_view> names;
  for (const NamedEncoding& named : kEncodings) names.push_back(named.name);
  names.push_back(kE8pName);
  names.insert(names.end(), std::begin(kMixes), std::end(kMixes));
  return names;
}

std::optional<Encoding> ChooseEncoding(std::string_view name, const MatrixPlace& place) {
  if (!IsGguf(name)) {
    if (place.role == kEmbedding || place.role == kHead || place.cols % 16 != 0) {
      return std::nullopt;
    }
    return FindEncoding(name);
  }
  if (place.cols % 32 != 0) return std::nullopt;
  const std::string_view type = ChooseGgufType(name, place);
  return FindEncoding(place.cols % kNestedBlockSize == 0 ? type : WithoutNesting(type));
}

}  // namespace baton
