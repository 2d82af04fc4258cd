#include "tests/kernels/support/quantized_reference.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/float16.h"
#include "kernels/formats/decode.h"
#include "kernels/formats/small_float.h"

namespace baton {
namespace {

constexpr int kWeightRoundings = 4;
constexpr double kDeviations = 6;
constexpr int kCpuBlockCols = 32;

// The input that a stored column multiplies, or -1.
int InputOf(const QuantizedMatrix& matrix, int col) {
  return matrix.input_columns().empty() ? col : matrix.input_columns()[col];
}

// 2^bits * |scale| + |min|
float CancellingSize(const Encoding& encoding, const UnpackedRows& row, int col) {
  const int group = encoding.GroupOf(col);
  const int block = col / kNestedBlockSize;
  const float scale = row.scales[group] * (row.block_scales.empty() ? 1 : row.block_scales[block]);
  float unit = row.block_mins.empty() ? 1 : row.block_mins[block];
  if (encoding.offset == Offset::kZeroPoint) unit = scale;
  return (std::ldexp(std::abs(scale), encoding.bits) + std::abs(row.offsets[group] * unit)) *
         std::abs(row.row_scales[0]);
}

double Size(const Estimate& estimate) { return std::abs(estimate.value) + estimate.error; }

}  // namespace

HostMatrix RandomTokens(Random& random, int rows, int cols, DType dtype) {
  HostMatrix tokens(rows, cols);
  for (int row = 0; row < rows; ++row) {
    // Products with random weights are then between about 0.5 and 4.
    const auto size =
        static_cast<float>((1 + random.Below(8)) / (2 * kRandomWeightStddev * std::sqrt(cols)));
    for (float& value : tokens[row]) {
      const float normal = random.Normal() * (random.Below(100) == 0 ? 4.0F : 1.0F);
      value =
          RoundTo(dtype, size * (row % 2 == 0 ? static_cast<float>(random.Below(3) - 1) : normal));
    }
  }
  return tokens;
}

QuantizedReference::QuantizedReference(const WeightSource& source, DType dtype)
    : parts_(source.parts), dtype_(dtype) {
  int rows = 0;
  for (const WeightPart& part : parts_) rows += part.rows;
  values_ = sizes_ = HostMatrix(rows, source.cols);
  int first_row = 0;
  for (const WeightPart& part : parts_) {
    AddPart(part, first_row);
    first_row += part.rows;
  }
}

void QuantizedReference::AddPart(const WeightPart& part, int first_row) {
  const QuantizedMatrix* matrix = part.quantized.get();
  if (matrix != nullptr) {
    std::ranges::copy(Dequantize(*matrix, values_.cols), values_[first_row].data());
  }
  UnpackedRows unpacked;
  for (int row = 0; row < part.rows; ++row) {
    const std::span<float> values = values_[first_row + row];
    const std::span<float> sizes = sizes_[first_row + row];
    for (int col = 0; col < values_.cols; ++col) {
      if (matrix == nullptr) {
        values[col] = LoadElement(part.data, part.dtype, row * part.row_stride + col);
      }
      sizes[col] = std::abs(values[col]);
    }
    if (matrix == nullptr || matrix->encoding().offset == Offset::kNone) continue;
    matrix->Unpack({row, 1}, {0, matrix->cols()}, unpacked);
    for (int col = 0; col < matrix->cols(); ++col) {
      const int input = InputOf(*matrix, col);
      if (input >= 0) sizes[input] = CancellingSize(matrix->encoding(), unpacked, col);
    }
  }
}

ExpectedMatrix QuantizedReference::Rows(const std::vector<int32_t>& rows) const {
  // A scale below float16's normal range is rounded to a fixed step, and levels multiply that.
  const double underflow = Estimate().RoundedTo(dtype_).error * 256;
  ExpectedMatrix out(static_cast<int>(rows.size()), values_.cols);
  for (int i = 0; i < out.rows; ++i) {
    if (rows[i] < 0 || rows[i] >= values_.rows) continue;
    for (int col = 0; col < out.cols; ++col) {
      const double error = kWeightRoundings * UnitRoundoff(dtype_) * sizes_[rows[i]][col];
      out[i][col] = {values_[rows[i]][col], error + underflow};
    }
  }
  return out;
}

bool QuantizedReference::HasFp8Inputs(const WeightPart& part) const {
  return dtype_ != DType::kF32 && part.quantized != nullptr &&
         part.quantized->encoding().fp8_inputs && part.quantized->encoding().group_size == 0;
}

std::vector<double> QuantizedReference::InputSteps(const WeightPart& part,
                                                   const std::vector<Estimate>& token) const {
  std::vector<double> steps(token.size());
  const double largest = Size(std::ranges::max(token, {}, Size));
  const bool stays_exact = std::ranges::all_of(token, [&](const Estimate& input) {
    return input.error == 0 && (input.value == 0 || Size(input) == largest);
  });
  const QuantizedMatrix* matrix = part.quantized.get();
  if (stays_exact || matrix == nullptr) return steps;

  if (HasFp8Inputs(part)) {
    for (size_t i = 0; i < steps.size(); ++i) {
      steps[i] = std::max(Size(token[i]) * 0x1p-4, largest / kMaxE4M3 * 0x1p-10);
    }
  }
  if (dtype_ != DType::kF32 || matrix->encoding().codebook == Codebook::kE4M3) return steps;
  for (int start = 0; start < matrix->cols(); start += kCpuBlockCols) {
    std::vector<int> inputs;
    for (int col = start; col < std::min(matrix->cols(), start + kCpuBlockCols); ++col) {
      if (InputOf(*matrix, col) >= 0) inputs.push_back(InputOf(*matrix, col));
    }
    double block_largest = 0;
    for (const int input : inputs) block_largest = std::max(block_largest, Size(token[input]));
    for (const int input : inputs) steps[input] = block_largest / 254;
  }
  return steps;
}

HostMatrix QuantizedReference::ProductErrors(const ExpectedMatrix& in) const {
  // An error that is spread evenly up to e has the variance e^2 / 3.
  constexpr double kSpread = kDeviations * kDeviations / 3;
  const double weight_spread = kSpread * kWeightRoundings * std::pow(UnitRoundoff(dtype_), 2);
  HostMatrix errors(in.rows, values_.rows);
  for (int64_t i = 0; i < in.rows; ++i) {
    const std::vector<Estimate> token(in.cells.begin() + i * in.cols,
                                      in.cells.begin() + (i + 1) * in.cols);
    double token_squares = 0;
    for (const Estimate& input : token) token_squares += input.value * input.value;
    int row = 0;
    for (const WeightPart& part : parts_) {
      const std::vector<double> steps = InputSteps(part, token);
      const double summing = HasFp8Inputs(part) ? 0x1p-10 : 0;
      for (const int end = row + part.rows; row < end; ++row) {
        const std::span<const float> values = values_[row];
        const std::span<const float> sizes = sizes_[row];
        double squares = 0;
        double row_squares = 0;
        for (int col = 0; col < in.cols; ++col) {
          const Estimate& input = token[col];
          const double square = values[col] * values[col];
          squares += square * (kSpread * steps[col] * steps[col] + input.error * input.error) +
                     weight_spread * std::pow(sizes[col] * input.value, 2);
          row_squares += square;
        }
        errors[i][row] = static_cast<float>(std::sqrt(squares) +
                                            summing * std::sqrt(row_squares * token_squares));
      }
    }
  }
  return errors;
}

HostMatrix ValuesOf(const ExpectedMatrix& matrix) {
  HostMatrix values(matrix.rows, matrix.cols);
  for (size_t i = 0; i < matrix.cells.size(); ++i) {
    values.values[i] = static_cast<float>(matrix.cells[i].value);
  }
  return values;
}

ExpectedMatrix GatherRows(const ExpectedMatrix& matrix, const std::vector<int32_t>& rows) {
  ExpectedMatrix out(static_cast<int>(rows.size()), matrix.cols);
  for (int i = 0; i < out.rows; ++i) {
    std::copy_n(&matrix.cells[int64_t{rows[i]} * matrix.cols], matrix.cols, out[i].begin());
  }
  return out;
}

}  // namespace baton
