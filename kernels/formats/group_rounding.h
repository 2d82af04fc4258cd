// How a group of weights that share a scale is rounded, for host and device code alike. Pure.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/formats/small_float.h"

namespace baton {

enum class NumberFormat : uint8_t {
  kInt4,  // With a float16 step and a zero point.
  kFp8,   // With a step that bfloat16 holds, since other engines keep it in the model's type.
  kMxfp4,
  kNvfp4,
};

// Whether an NVFP4 group's largest magnitude becomes 6 or 4. The first three try both, and take 4
// where the squared, the absolute or the largest error is less. That is Four Over Six.
enum class ScaleRule : uint8_t { kMse, kMae, kAbsMax, kStatic6, kStatic4 };

inline constexpr int kNvfp4GroupSize = 16;

struct Rounding {
  NumberFormat format = NumberFormat::kInt4;
  int group_size = 0;
  ScaleRule rule = ScaleRule::kMse;
  float global_scale = 1;  // Divides NVFP4's scales.
};

// For a matrix whose largest magnitude is `peak`. Trying both takes room for scales 1.5 times as
// large.
constexpr float Nvfp4GlobalScale(ScaleRule rule, float peak) {
  if (peak < 0x1p-100F) return 1;
  if (rule == ScaleRule::kStatic6) return 6 * 448 / peak;
  return (rule == ScaleRule::kStatic4 ? 4 * 448 : 6 * 256) / peak;
}

struct GroupScale {
  float step = 0;     // What the level 1 stands for.
  float inverse = 0;  // Or 0 if the step is.
  uint8_t extra = 0;  // The zero point of integers, or FP4's scale as it is stored.
};

struct Rounded {
  uint8_t code = 0;
  float value = 0;
};

// These have no branches and call no library, so that loops over them vectorize.
constexpr float Larger(float a, float b) { return a > b ? a : b; }
constexpr float Clamp(float x, float low, float high) { return Larger(x < high ? x : high, low); }
constexpr float Magnitude(float x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0x7FFFFFFF);
}
// Ties go to the even integer.
constexpr float NearestInteger(float x) { return (x + 0x1.8p23F) - 0x1.8p23F; }

// Finite float16 numbers. Narrowing rounds to nearest, ties to even, and saturates.
constexpr float HalfToFloat(uint16_t bits) {
  const int32_t magnitude = bits & 0x7FFF;
  const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const int32_t normal = (magnitude << 13) + (112 << 23);
  const int32_t is_subnormal = magnitude < 0x400 ? -1 : 0;
  return std::bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                              ((bits & 0x8000) << 16));
}

constexpr uint16_t FloatToHalf(float value) {
  const float magnitude = Clamp(Magnitude(value), 0, 65504);
  const auto bits = std::bit_cast<int32_t>(magnitude);
  // A float's last bit is worth 2^-24 at 1/2.
  const int32_t subnormal = std::bit_cast<int32_t>(magnitude + 0.5F) - (126 << 23);
  const int32_t normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
  return (magnitude < 0x1p-14F ? subnormal : normal) |
         ((std::bit_cast<uint32_t>(value) >> 16) & 0x8000);
}

// `value` is finite.
constexpr float NearestBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000);
}

constexpr GroupScale MakeScale(float step, uint8_t extra = 0) {
  return {step, step >= 0x1p-126F ? 1 / step : 0, extra};
}

// The range of a group includes zero.
constexpr GroupScale Int4Scale(float low, float high) {
  GroupScale scale = MakeScale(HalfToFloat(FloatToHalf(Larger(high - low, 1e-5F) / 15)));
  scale.extra = static_cast<uint8_t>(NearestInteger(Clamp(-low * scale.inverse, 0, 15)));
  return scale;
}

constexpr GroupScale Fp8Scale(float peak) {
  return MakeScale(NearestBf16(Larger(peak / kMaxE4M3, 0x1p-100F)));
}

// The least power of two under which `peak` is at most 6.
constexpr GroupScale Mxfp4Scale(float peak) {
  const uint32_t exponent = (std::bit_cast<uint32_t>(peak / 6) + 0x7FFFFF) >> 23;
  return MakeScale(E8M0ToFloat(exponent), exponent);
}

// In the order of operations of the Four Over Six reference, so that even ties fall alike.
constexpr GroupScale Nvfp4Scale(const Rounding& rounding, float peak, float level, float stretch) {
  const uint8_t code = FloatToE4M3(peak / level * rounding.global_scale * stretch);
  return MakeScale(1 / rounding.global_scale * E4M3ToFloat(code), code);
}

constexpr Rounded RoundToInt4(float x, const GroupScale& scale) {
  const float zero = scale.extra;
  const float level = NearestInteger(Clamp(x * scale.inverse, -zero, 15 - zero));
  return {static_cast<uint8_t>(level + zero), level * scale.step};
}

constexpr Rounded RoundToE4M3(float x, const GroupScale& scale) {
  const uint8_t code = FloatToE4M3(x / scale.step);
  return {code, E4M3ToFloat(code) * scale.step};
}

constexpr Rounded RoundToE2M1(float x, const GroupScale& scale) {
  const float magnitude = Clamp(Magnitude(x) * scale.inverse, 0, 6);
  // Levels are 1/2 apart below 2, 1 apart below 4, and then 2 apart. At `shift`, so are floats.
  const int32_t octave = (magnitude >= 2 ? 1 : 0) + (magnitude >= 4 ? 1 : 0);
  const int32_t shift = (127 + 22 + octave) << 23;
  const float shifted = magnitude + std::bit_cast<float>(shift);
  const int32_t code = std::bit_cast<int32_t>(shifted) - shift + 2 * octave;
  const float value = (shifted - std::bit_cast<float>(shift)) * scale.step;
  return {static_cast<uint8_t>(code | (x < 0 ? 8 : 0)), x < 0 ? -value : value};
}

// `value(i)` is the group's i-th, and none is larger than `peak`.
template <typename Values>
constexpr GroupScale ChooseNvfp4Scale(const Rounding& rounding, float peak, Values value) {
  const ScaleRule rule = rounding.rule;
  if (rule == ScaleRule::kStatic4) return Nvfp4Scale(rounding, peak, 4, 1);
  const GroupScale six = Nvfp4Scale(rounding, peak, 6, 1);
  if (rule == ScaleRule::kStatic6) return six;
  const GroupScale four = Nvfp4Scale(rounding, peak, 6, 1.5F);
  const auto loss = [&](const GroupScale& scale) {
    float errors[kNvfp4GroupSize] = {};
    for (int i = 0; i < kNvfp4GroupSize; ++i) {
      errors[i] = Magnitude(RoundToE2M1(value(i), scale).value - value(i));
    }
    float total = 0;
    for (const float error : errors) {
      total = rule == ScaleRule::kAbsMax
                  ? Larger(total, error)
                  : total + (rule == ScaleRule::kMse ? error * error : error);
    }
    return total;
  };
  return loss(four) < loss(six) ? four : six;
}

}  // namespace baton
