// The inner loops over one stretch of one panel, laid out as quantized_panels.h says. Pure.
#pragma once

#include <cstdint>

#include "kernels/cpu/quantized_panels.h"

namespace baton::cpu {

// Tokens that `multiply` takes at once where there is AMX; its other kernels take divisors of it.
inline constexpr int kAmxTokens = 16;

// One token's inputs to one block, rounded to 8 bits: input i is about scale * levels[i].
struct RoundedBlock {
  int8_t levels[kBlockCols];
  float scale;
  // For each group in the block: what makes up for its levels' bias, or multiplies its offset.
  union {
    int32_t start;  // -level_bias * the sum of `levels`, if that bias is not 0.
    float sum;      // Otherwise the sum of `levels`.
  } groups[2];
};

// The same for widened codes.
struct FloatBlock {
  float values[kBlockCols];
};

struct Stretch {
  const PanelFormat* format;
  const uint8_t* data;
  int cols;  // In whole blocks.
};

struct StretchKernels {
  // Adds the products with `in`, which is [blocks][tokens], to sums[tokens][kPanelRows]. Meanwhile
  // it fetches the stretch that follows.
  void (*multiply)(const Stretch& stretch, const void* in, int tokens, float* sums);
  // Writes the values of one row, before its row scale.
  void (*read_row)(const Stretch& stretch, int row, float* out);
};

// The kernels for this processor.
StretchKernels KernelsFor(const PanelFormat& format);

}  // namespace baton::cpu
