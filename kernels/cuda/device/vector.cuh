// 16-bit elements in registers: pairs in a word, and eight in one 16-byte access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace baton::cuda {

inline constexpr int kVectorSize = 8;

template <typename T>
inline constexpr bool kIsBf16 = std::is_same_v<T, __nv_bfloat16>;

template <typename T>
__device__ inline uint32_t PackPair(float low, float high) {
  uint32_t pair = 0;
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not read assembly.
  if constexpr (kIsBf16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T>
__device__ inline float2 UnpackPair(uint32_t pair) {
  if constexpr (kIsBf16<T>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  } else {
    return {__half2float(__ushort_as_half(pair & 0xFFFF)),
            __half2float(__ushort_as_half(pair >> 16))};
  }
}

struct Floats {
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  float values[kVectorSize];
};

template <typename T>
__device__ inline Floats Unpack(uint4 packed) {
  const float2 a = UnpackPair<T>(packed.x);
  const float2 b = UnpackPair<T>(packed.y);
  const float2 c = UnpackPair<T>(packed.z);
  const float2 d = UnpackPair<T>(packed.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

template <typename T>
__device__ inline uint4 Pack(const Floats& x) {
  return {PackPair<T>(x[0], x[1]), PackPair<T>(x[2], x[3]), PackPair<T>(x[4], x[5]),
          PackPair<T>(x[6], x[7])};
}

__device__ inline uint4 LoadPacked(const void* address) {
  return *static_cast<const uint4*>(address);
}

__device__ inline void StorePacked(void* address, uint4 packed) {
  *static_cast<uint4*>(address) = packed;
}

template <typename T>
__device__ inline Floats LoadVector(const T* address) {
  if constexpr (std::is_same_v<T, float>) {
    const float4 low = reinterpret_cast<const float4*>(address)[0];
    const float4 high = reinterpret_cast<const float4*>(address)[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  } else {
    return Unpack<T>(LoadPacked(address));
  }
}

template <typename T>
__device__ inline void StoreVector(T* address, const Floats& x) {
  StorePacked(address, Pack<T>(x));
}

__device__ inline Floats operator+(Floats a, const Floats& b) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) a[i] += b[i];
  return a;
}

__device__ inline Floats operator*(Floats a, const Floats& b) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) a[i] *= b[i];
  return a;
}

__device__ inline Floats operator+(Floats a, float b) {
#pragma unroll
  for (float& value : a.values) value += b;
  return a;
}

__device__ inline Floats operator*(Floats a, float b) {
#pragma unroll
  for (float& value : a.values) value *= b;
  return a;
}

__device__ inline float Sum(const Floats& x) {
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

// The start of a row of a Matrix or a Weight.
template <typename T, typename View>
__device__ inline auto* Row(const View& view, int row) {
  using Element = std::conditional_t<std::is_same_v<decltype(view.data), void*>, T, const T>;
  return static_cast<Element*>(view.data) + static_cast<int64_t>(row) * view.cols;
}

}  // namespace baton::cuda
