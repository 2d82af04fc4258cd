// Widening small floats to pairs of the 16-bit type T, by moving their bits. This is as fast as the
// conversion instructions, and needs no GPU that has them.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/pair.cuh"

namespace baton::cuda {

template <typename T>
inline constexpr int kMantissaBits = kIsBf16<T> ? 7 : 10;

// A pair of 2^exponent.
template <typename T>
constexpr uint32_t PowerOfTwoPair(int exponent) {
  return ((exponent + (kIsBf16<T> ? 127U : 15U)) << kMantissaBits<T>)*0x10001;
}

// Negative counts shift to the right.
constexpr uint32_t ShiftLeft(uint32_t word, int count) {
  return count >= 0 ? word << count : word >> -count;
}

// The E4M3 values in two bytes of `word`, too small by the difference of the exponents' biases.
template <typename T>
__device__ inline uint32_t SpreadE4M3(uint32_t word, int low_byte, int high_byte) {
  constexpr int kShift = kMantissaBits<T> - 3;
  const uint32_t sign_extended = PickBytes(word, 0, 0x8080 + low_byte * 0x11 + high_byte * 0x1100);
  return (sign_extended << kShift) & (0x8000 | 0x7F << kShift) * 0x10001U;
}

// The same values, exactly.
template <typename T>
__device__ inline uint32_t WidenE4M3(uint32_t word, int low_byte, int high_byte) {
  return MultiplyPairs<T>(SpreadE4M3<T>(word, low_byte, high_byte),
                          PowerOfTwoPair<T>(kIsBf16<T> ? 120 : 8));
}

// Eight values, in order.
template <typename T>
__device__ inline uint4 WidenE4M3(uint32_t first, uint32_t second) {
  return {WidenE4M3<T>(first, 0, 1), WidenE4M3<T>(first, 2, 3), WidenE4M3<T>(second, 0, 1),
          WidenE4M3<T>(second, 2, 3)};
}

// The E2M1 values whose parts start at these bits of the halves of `word`, too small as in
// SpreadE4M3.
template <typename T>
__device__ inline uint32_t SpreadE2M1(uint32_t word, int sign_bit, int magnitude_bit) {
  constexpr int kTarget = kMantissaBits<T> - 1;
  constexpr uint32_t kMagnitudes = (7U << kTarget) * 0x10001;
  const uint32_t signs = word << (15 - sign_bit);
  if (15 - sign_bit == kTarget - magnitude_bit) return signs & (0x80008000 | kMagnitudes);
  return MaskInto(ShiftLeft(word, kTarget - magnitude_bit), kMagnitudes, signs & 0x80008000);
}

}  // namespace baton::cuda
