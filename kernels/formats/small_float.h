// Scalar conversion of the 8-bit floats that codes and scales are stored in. Pure.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace baton {

// E4M3 is the "fn" kind: it has no infinity, and only these two codes are NaN.
constexpr bool IsE4M3Nan(uint8_t code) { return (code & 0x7F) == 0x7F; }

inline constexpr float kMaxE4M3 = 448;

// `code` is not NaN.
constexpr float E4M3ToFloat(uint8_t code) {
  const uint32_t magnitude = code & 0x7F;
  const float value = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F
                                    : std::bit_cast<float>((magnitude << 20) + (120U << 23));
  return (code & 0x80) != 0 ? -value : value;
}

// Rounds to nearest, ties to even, and saturates. Has no branch, so that loops over it vectorize.
constexpr uint8_t FloatToE4M3(float value) {
  const auto bits = std::bit_cast<int32_t>(value);
  const int32_t magnitude = std::min(bits & 0x7FFFFFFF, std::bit_cast<int32_t>(kMaxE4M3));
  // A float's last bit is worth 2^-9 at 2^14, so this addition does the rounding.
  const int32_t subnormal = std::bit_cast<int32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) -
                            std::bit_cast<int32_t>(0x1p14F);
  const int32_t normal = (magnitude - (120 << 23) + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20;
  const int32_t is_subnormal = magnitude < std::bit_cast<int32_t>(0x1p-6F) ? -1 : 0;
  return (subnormal & is_subnormal) | (normal & ~is_subnormal) | ((bits >> 24) & 0x80);
}

inline constexpr uint8_t kE8M0Nan = 0xFF;

// 2^(code - 127). `code` is not NaN.
constexpr float E8M0ToFloat(uint8_t code) {
  return code == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{code} << 23);
}

// The inverse, for a power of two.
constexpr uint8_t FloatToE8M0(float value) { return std::bit_cast<uint32_t>(value) >> 23; }

}  // namespace baton
