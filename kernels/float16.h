// Scalar conversion between float and the stored element types, for load time and tests.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/formats/small_float.h"
#include "kernels/tensor.h"

namespace baton {

inline float Bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
inline uint16_t FloatToBf16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

inline float F16ToFloat(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

inline uint16_t FloatToF16(float value) {
  return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}

// Element `index` of an array of `dtype`, which may have any alignment.
inline float LoadElement(const void* array, DType dtype, int64_t index) {
  const char* address = static_cast<const char*>(array) + index * SizeOf(dtype);
  if (dtype == DType::kF32) {
    float value = 0;
    std::memcpy(&value, address, sizeof(value));
    return value;
  }
  if (dtype == DType::kFp8) return IsE4M3Nan(*address) ? NAN : E4M3ToFloat(*address);
  uint16_t bits = 0;
  std::memcpy(&bits, address, sizeof(bits));
  return dtype == DType::kBF16 ? Bf16ToFloat(bits) : F16ToFloat(bits);
}

inline void StoreElement(void* array, DType dtype, int64_t index, float value) {
  char* address = static_cast<char*>(array) + index * SizeOf(dtype);
  if (dtype == DType::kF32) {
    std::memcpy(address, &value, sizeof(value));
    return;
  }
  if (dtype == DType::kFp8) {
    *address = static_cast<char>(std::isnan(value) ? 0x7F : FloatToE4M3(value));
    return;
  }
  const uint16_t bits = dtype == DType::kBF16 ? FloatToBf16(value) : FloatToF16(value);
  std::memcpy(address, &bits, sizeof(bits));
}

}  // namespace baton
