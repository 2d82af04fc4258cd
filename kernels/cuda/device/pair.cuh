// Arithmetic on a word that holds two values of the 16-bit type T.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/device/vector.cuh"

namespace baton::cuda {

template <typename T>
using PairOf = std::conditional_t<kIsBf16<T>, __nv_bfloat162, __half2>;

template <typename T>
__device__ inline PairOf<T> AsPair(uint32_t word) {
  return reinterpret_cast<const PairOf<T>&>(word);
}

template <typename Pair>
__device__ inline uint32_t AsWord(const Pair& pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

template <typename T>
__device__ inline uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  return AsWord(__hsub2_rn(AsPair<T>(a), AsPair<T>(b)));
}

template <typename T>
__device__ inline uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  return AsWord(__hmul2_rn(AsPair<T>(a), AsPair<T>(b)));
}

template <typename T>
__device__ inline uint32_t MultiplyAddPairs(uint32_t a, uint32_t b, uint32_t c) {
  return AsWord(__hfma2(AsPair<T>(a), AsPair<T>(b), AsPair<T>(c)));
}

// The low or the high value, twice. It costs nothing as an operand of the functions above.
template <typename T>
__device__ inline uint32_t Repeat(uint32_t word, bool high) {
  const T value = high ? AsPair<T>(word).y : AsPair<T>(word).x;
  return AsWord(PairOf<T>(value, value));
}

// (a & mask) | b as one instruction, which the compiler does not manage with two constants.
__device__ inline uint32_t MaskInto(uint32_t a, uint32_t mask, uint32_t b) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// Each of the low four nibbles of `selector` picks a byte of b:a; or, plus 8, repeats its sign.
__device__ inline uint32_t PickBytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

}  // namespace baton::cuda
