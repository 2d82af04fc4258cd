// How a quantized weight's numbers stand for its values. One description covers every format, so
// that importers and back ends need not know each other. Pure.
//
// With g = column / group_size and b = column / kNestedBlockSize, a weight's value is
//
//   row_scale * (block_scale[b] * scale[g] * (Level(code) - zero_point[g]) - block_min[b] * min[g])
//
// where a factor that the encoding lacks is 1, and a term that it lacks is 0.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/tensor.h"

namespace baton {

// What Level(code) is.
enum class Codebook : uint8_t {
  kInteger,  // The code itself; less 2^(bits - 1) if the encoding has no offset.
  kE2M1,     // kE2M1Levels
  kIq4,      // kIq4Levels
  kE4M3,     // An 8-bit float, never NaN.
};

inline constexpr std::array<float, 16> kE2M1Levels = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                      -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
inline constexpr std::array<int8_t, 16> kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                      1,    13,   25,  38,  53,  69,  89,  113};

// The type that holds every scale and min of an encoding exactly.
enum class ScaleType : uint8_t {
  kF32,
  kF16,
  kBF16,
  kE4M3,
  kE8M0,  // A power of two.
  // Scales are integers from -128 to 127 and mins from 0 to 63, under float16 block scales and
  // block mins. With 2-bit codes, scales and mins are from 0 to 15.
  kNested,
};

inline constexpr int kNestedBlockSize = 256;

// Only integer codes have one.
enum class Offset : uint8_t {
  kNone,
  kZeroPoint,  // An integer from 0 to 2^bits - 1.
  kMin,
};

struct Encoding {
  Codebook codebook = Codebook::kInteger;
  int bits = 4;  // 2 to 6, or 8.
  // Columns per scale: 16, a multiple of 32, or 0 for the whole row. A row's last group may be
  // short. Of the encodings with an offset, only the 2-bit one has groups of 16.
  int group_size = 0;
  ScaleType scale_type = ScaleType::kF16;
  Offset offset = Offset::kNone;
  // The checkpoint is meant for inputs that are rounded to FP8 too, so a back end may do that.
  bool fp8_inputs = false;

  constexpr int NumGroups(int cols) const {
    return group_size == 0 ? 1 : CeilDiv(cols, group_size);
  }
  constexpr int GroupOf(int col) const { return group_size == 0 ? 0 : col / group_size; }

  friend bool operator==(const Encoding&, const Encoding&) = default;
};

}  // namespace baton
