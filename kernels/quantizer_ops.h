// The ops that quantize weights. They enqueue on their back end's stream, and every pointer is
// device memory.
//
// Nearly all the arithmetic is in Multiply. The other ops are sets of independent items, whose code
// both back ends compile from quantizer_items.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "kernels/formats/group_rounding.h"
#include "kernels/tensor.h"

namespace baton {

// Any rectangle of a matrix, or its transpose. Strides are in elements, and one of them is 1.
struct View {
  void* data = nullptr;
  DType dtype = DType::kF32;  // Only Copy takes another.
  int rows = 0;
  int cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;

  static constexpr View Of(const Matrix& m) { return {m.data, m.dtype, m.rows, m.cols, m.cols}; }

  constexpr int64_t size() const { return int64_t{rows} * cols; }
  constexpr int64_t Index(int64_t row, int64_t col) const {
    return row * row_stride + col * col_stride;
  }
  constexpr float* floats() const { return static_cast<float*>(data); }
  constexpr float& At(int64_t row, int64_t col) const { return floats()[Index(row, col)]; }

  constexpr View Transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }
  constexpr View Rows(int first, int count) const {
    void* start = static_cast<std::byte*>(data) + first * row_stride * SizeOf(dtype);
    return {start, dtype, count, cols, row_stride, col_stride};
  }
  constexpr View Cols(int first, int count) const {
    return Transposed().Rows(first, count).Transposed();
  }
};

// out = factor * left * right, plus what `out` held if `accumulate`. The rows of `out` are
// contiguous, and it overlaps neither operand.
struct MultiplyArgs {
  View out;
  View left;
  View right;
  float factor = 1;
  bool accumulate = false;
  // The operands may be rounded to 11 bits, which is several times faster on a GPU.
  bool approximate = false;
  // So many products, each with its matrices these numbers of elements after the last one's.
  int count = 1;
  int64_t out_step = 0;
  int64_t left_step = 0;
  int64_t right_step = 0;
};

// out[r][c] = factor * row_scales[r] * col_scales[c] * in[row_indices[r]][c], between any of the
// 16-bit and 32-bit types. The arrays are optional. `out` may be `in`, if there are no indices.
struct CopyArgs {
  View out;
  View in;
  float factor = 1;
  const float* row_scales = nullptr;
  const float* col_scales = nullptr;
  const int32_t* row_indices = nullptr;
};

// out[r][g] = the sum of a[r][c] * b[r][c] over the g-th of out.cols equal runs of columns.
struct DotArgs {
  View out;
  View a;
  View b;
};

// out[r] = the largest magnitude of in[r][c] * col_scales[c], which are optional.
struct PeaksArgs {
  float* out = nullptr;
  View in;
  const float* col_scales = nullptr;
};

// A group is clamped to these parts of its lowest and its highest value.
struct Clip {
  float low = 1;
  float high = 1;
};

// Rounds each group of a row of weights[r][c] * col_scales[c], as group_rounding.h says. All the
// arrays are row-major and optional.
struct RoundArgs {
  View weights;  // Contiguous.
  Rounding rounding;
  const float* col_scales = nullptr;
  Clip clip;
  const Clip* clips = nullptr;  // For each group, in place of `clip`.

  float* errors = nullptr;   // For each weight: what its code stands for / its column's scale - it.
  uint8_t* codes = nullptr;  // For each weight.
  float* steps = nullptr;    // For each group, as in GroupScale.
  uint8_t* extras = nullptr;  // The same.
};

// Packs each eight 4-bit codes of a row into a word, the first in the lowest bits.
struct PackArgs {
  uint32_t* out = nullptr;  // [rows][cols / 8]
  const uint8_t* codes = nullptr;
  int rows = 0;
  int cols = 0;
  bool transposed = false;   // The codes lie as [cols][rows].
  bool evens_first = false;  // The order in a word is 0, 2, 4, 6, 1, 3, 5, 7.
};

// Where losses[i] < least[i], it takes that place, and choices[i] becomes `choice`.
struct KeepLeastArgs {
  float* least = nullptr;
  Clip* choices = nullptr;
  const float* losses = nullptr;
  Clip choice;
  int64_t count = 0;
  bool is_first = false;  // `least` holds nothing yet.
};

// out = in * pivot^-1, for eight columns and a symmetric, positive definite pivot.
struct DivideArgs {
  View out;
  View in;
  View pivot;
};

// Gives each row of eight `targets` the nearest E8P code, and takes that code's vector from the
// same row of `remainders`.
struct NearestE8pArgs {
  View targets;
  View remainders;
  uint16_t* codes = nullptr;
  int64_t code_stride = 0;
  const uint16_t* patterns = nullptr;  // A copy of kE8pPatterns.
};

using ItemOp = std::variant<CopyArgs, DotArgs, PeaksArgs, RoundArgs, PackArgs, KeepLeastArgs,
                            DivideArgs, NearestE8pArgs>;

class QuantizerOps {
 public:
  virtual ~QuantizerOps() = default;

  virtual void Multiply(const MultiplyArgs& args) = 0;
  virtual void Run(const ItemOp& op) = 0;
};

}  // namespace baton
