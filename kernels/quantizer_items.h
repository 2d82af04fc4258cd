// The item ops of quantizer_ops.h, written once for host and device code. A back end calls RunItem
// for every index below NumItems, in any order and from any threads.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/formats/e8p_codebook.h"
#include "kernels/formats/group_rounding.h"
#include "kernels/quantizer_ops.h"

namespace baton {

constexpr float LoadFloat(const View& view, int64_t index) {
  if (view.dtype == DType::kF32) return view.floats()[index];
  const uint16_t bits = static_cast<const uint16_t*>(view.data)[index];
  if (view.dtype == DType::kBF16) return std::bit_cast<float>(uint32_t{bits} << 16);
  // An overflow in a model's activations must still show.
  return (bits & 0x7C00) == 0x7C00 ? std::bit_cast<float>(0x7FC00000) : HalfToFloat(bits);
}

constexpr void StoreFloat(const View& view, int64_t index, float value) {
  if (view.dtype == DType::kF32) {
    view.floats()[index] = value;
  } else {
    static_cast<uint16_t*>(view.data)[index] =
        view.dtype == DType::kF16 ? FloatToHalf(value)
                                  : std::bit_cast<uint32_t>(NearestBf16(value)) >> 16;
  }
}

inline constexpr int kCopyItemCols = 8;

constexpr int64_t NumItems(const CopyArgs& args) {
  return int64_t{args.out.rows} * CeilDiv(args.out.cols, kCopyItemCols);
}

constexpr void RunItem(const CopyArgs& args, int64_t item) {
  const int per_row = CeilDiv(args.out.cols, kCopyItemCols);
  const int64_t row = item / per_row;
  const int64_t first = item % per_row * kCopyItemCols;
  const int64_t from = args.row_indices == nullptr ? row : args.row_indices[row];
  const float factor = args.factor * (args.row_scales == nullptr ? 1 : args.row_scales[row]);
  for (int64_t col = first; col < first + kCopyItemCols && col < args.out.cols; ++col) {
    const float scale = factor * (args.col_scales == nullptr ? 1 : args.col_scales[col]);
    StoreFloat(args.out, args.out.Index(row, col),
               scale * LoadFloat(args.in, args.in.Index(from, col)));
  }
}

constexpr int64_t NumItems(const DotArgs& args) { return args.out.size(); }

constexpr void RunItem(const DotArgs& args, int64_t item) {
  const int64_t row = item / args.out.cols;
  const int64_t run = item % args.out.cols;
  const int length = args.a.cols / args.out.cols;
  // Several sums do not wait for each other.
  constexpr int kSums = 8;
  float sums[kSums] = {};
  const auto term = [&](int64_t col) { return args.a.At(row, col) * args.b.At(row, col); };
  const int64_t end = (run + 1) * length;
  int64_t col = run * length;
  for (; col + kSums <= end; col += kSums) {
    for (int i = 0; i < kSums; ++i) sums[i] += term(col + i);
  }
  float total = 0;
  for (; col < end; ++col) total += term(col);
  for (const float sum : sums) total += sum;
  args.out.At(row, run) = total;
}

constexpr int64_t NumItems(const PeaksArgs& args) { return args.in.rows; }

constexpr void RunItem(const PeaksArgs& args, int64_t row) {
  float peak = 0;
  for (int col = 0; col < args.in.cols; ++col) {
    const float scale = args.col_scales == nullptr ? 1 : args.col_scales[col];
    peak = Larger(peak, Magnitude(args.in.At(row, col) * scale));
  }
  args.out[row] = peak;
}

constexpr int64_t NumItems(const RoundArgs& args) {
  return args.weights.size() / args.rounding.group_size;
}

constexpr void RunItem(const RoundArgs& args, int64_t group) {
  const Rounding rounding = args.rounding;
  const int size = rounding.group_size;
  const int64_t first = group * size;
  const float* weights = args.weights.floats() + first;
  const float* scales =
      args.col_scales == nullptr ? nullptr : args.col_scales + first % args.weights.cols;
  const auto scale_of = [scales](int i) { return scales == nullptr ? 1 : scales[i]; };

  // Positive floats order as their bits do, and an integer maximum may be vectorized.
  int32_t most_below = 0;
  int32_t most_above = 0;
  for (int i = 0; i < size; ++i) {
    const auto bits = std::bit_cast<int32_t>(weights[i] * scale_of(i));
    most_below = std::max(most_below, bits ^ INT32_MIN);
    most_above = std::max(most_above, bits);
  }
  const Clip clip = args.clips == nullptr ? args.clip : args.clips[group];
  const float low = -std::bit_cast<float>(most_below) * clip.low;
  const float high = std::bit_cast<float>(most_above) * clip.high;
  const float peak = Larger(-low, high);
  const auto value = [=](int i) { return Clamp(weights[i] * scale_of(i), low, high); };

  const auto finish = [&](const GroupScale scale, auto round) {
    if (args.steps != nullptr) args.steps[group] = scale.step;
    if (args.extras != nullptr) args.extras[group] = scale.extra;
    if (float* errors = args.errors; errors != nullptr) {
      for (int i = 0; i < size; ++i) {
        errors[first + i] = round(value(i), scale).value / scale_of(i) - weights[i];
      }
    }
    if (uint8_t* codes = args.codes; codes != nullptr) {
      for (int i = 0; i < size; ++i) codes[first + i] = round(value(i), scale).code;
    }
  };
  if (rounding.format == NumberFormat::kInt4) {
    finish(Int4Scale(low, high),
           [](float x, const GroupScale& scale) { return RoundToInt4(x, scale); });
  } else if (rounding.format == NumberFormat::kFp8) {
    finish(Fp8Scale(peak), [](float x, const GroupScale& scale) { return RoundToE4M3(x, scale); });
  } else {
    finish(rounding.format == NumberFormat::kMxfp4 ? Mxfp4Scale(peak)
                                                   : ChooseNvfp4Scale(rounding, peak, value),
           [](float x, const GroupScale& scale) { return RoundToE2M1(x, scale); });
  }
}

constexpr int64_t NumItems(const PackArgs& args) { return int64_t{args.rows} * (args.cols / 8); }

constexpr void RunItem(const PackArgs& args, int64_t item) {
  // Neighbouring items read neighbouring codes.
  const int words = args.cols / 8;
  const int64_t row = args.transposed ? item % args.rows : item / words;
  const int64_t index = args.transposed ? item / args.rows : item % words;
  uint32_t word = 0;
  for (int place = 0; place < 8; ++place) {
    const int64_t col = 8 * index + (args.evens_first ? 2 * (place % 4) + place / 4 : place);
    const uint32_t code =
        args.codes[args.transposed ? col * args.rows + row : row * args.cols + col];
    word |= code << (4 * place);
  }
  args.out[row * words + index] = word;
}

constexpr int64_t NumItems(const KeepLeastArgs& args) { return args.count; }

constexpr void RunItem(const KeepLeastArgs& args, int64_t item) {
  if (args.is_first || args.losses[item] < args.least[item]) {
    args.least[item] = args.losses[item];
    args.choices[item] = args.choice;
  }
}

constexpr int64_t NumItems(const DivideArgs& args) { return args.out.rows; }

// Gaussian elimination, which needs no pivoting for such a matrix.
constexpr void RunItem(const DivideArgs& args, int64_t row) {
  float system[kE8pWidth][kE8pWidth + 1] = {};
  for (int i = 0; i < kE8pWidth; ++i) {
    for (int j = 0; j < kE8pWidth; ++j) system[i][j] = args.pivot.At(i, j);
    system[i][kE8pWidth] = args.in.At(row, i);
  }
  for (int i = 0; i < kE8pWidth; ++i) {
    const float inverse = 1 / system[i][i];
    for (int below = i + 1; below < kE8pWidth; ++below) {
      const float factor = system[below][i] * inverse;
      for (int j = i + 1; j <= kE8pWidth; ++j) system[below][j] -= factor * system[i][j];
    }
  }
  for (int i = kE8pWidth - 1; i >= 0; --i) {
    const float unknown = system[i][kE8pWidth] / system[i][i];
    for (int above = 0; above < i; ++above) system[above][kE8pWidth] -= system[above][i] * unknown;
    args.out.At(row, i) = unknown;
  }
}

constexpr int64_t NumItems(const NearestE8pArgs& args) { return args.targets.rows; }

constexpr void RunItem(const NearestE8pArgs& args, int64_t row) {
  float targets[kE8pWidth] = {};
  for (int i = 0; i < kE8pWidth; ++i) targets[i] = args.targets.At(row, i);
  const uint16_t code = E8pSearch(targets, args.patterns).code();
  args.codes[row * args.code_stride] = code;
  const uint32_t word = E8pPatternWord(args.patterns[code >> 8]) ^ E8pSignWord(code & 255);
  for (int i = 0; i < kE8pWidth; ++i) args.remainders.At(row, i) -= E8pWeight(word, i);
}

}  // namespace baton
