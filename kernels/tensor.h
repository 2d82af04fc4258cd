// Element types and non-owning views of device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace baton {

// kFp8 is E4M3, and only a KV cache has it.
enum class DType : uint8_t { kF32, kF16, kBF16, kFp8 };

constexpr size_t SizeOf(DType dtype) {
  if (dtype == DType::kFp8) return 1;
  return dtype == DType::kF32 ? 4 : 2;
}

// The name that `--dtype` and config.json use.
constexpr std::string_view NameOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "float32";
    case DType::kF16:
      return "float16";
    case DType::kBF16:
      return "bfloat16";
    case DType::kFp8:
      return "fp8";
  }
  return "";
}

template <typename T>
constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// A row-major matrix whose rows are contiguous. `data` is aligned to 16 bytes.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int rows = 0;
  int cols = 0;

  size_t size_bytes() const { return static_cast<size_t>(rows) * cols * SizeOf(dtype); }

  // The first `count` rows.
  Matrix Top(int count) const { return {data, dtype, count, cols}; }
};

// A [rows, cols] weight in whatever layout its back end's kernels want. Made by
// Backend::LoadWeight, and read by nothing but that back end.
struct Weight {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  int rows = 0;  // Output features, or table entries.
  int cols = 0;  // Input features.
  // Null for a plain matrix of `dtype`. Otherwise the back end's own description of a quantized
  // weight, in host memory that lives as long as the weight's storage.
  const void* layout = nullptr;
};

}  // namespace baton
