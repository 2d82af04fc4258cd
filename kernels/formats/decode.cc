#include "kernels/formats/decode.h"

#include <cstddef>

#include "kernels/formats/small_float.h"

namespace baton {
namespace {

int ScaleBits(const Encoding& encoding) {
  switch (encoding.scale_type) {
    case ScaleType::kF32:
      return 32;
    case ScaleType::kF16:
    case ScaleType::kBF16:
      return 16;
    case ScaleType::kNested:
      return encoding.bits == 2 ? 4 : 8;
    case ScaleType::kE4M3:
    case ScaleType::kE8M0:
      break;
  }
  return 8;
}

}  // namespace

float Level(const Encoding& encoding, uint8_t code) {
  switch (encoding.codebook) {
    case Codebook::kE2M1:
      return kE2M1Levels[code];
    case Codebook::kIq4:
      return kIq4Levels[code];
    case Codebook::kE4M3:
      return E4M3ToFloat(code);
    case Codebook::kInteger:
      break;
  }
  const int center = encoding.offset == Offset::kNone ? 1 << (encoding.bits - 1) : 0;
  return static_cast<float>(code - center);
}

void Decode(const Encoding& encoding, const UnpackedRows& unpacked, std::span<float> out) {
  const bool nested = encoding.scale_type == ScaleType::kNested;
  for (int64_t row = 0; row < unpacked.rows; ++row) {
    for (int col = 0; col < unpacked.cols; ++col) {
      const int64_t index = row * unpacked.cols + col;
      const int64_t group = row * unpacked.groups + encoding.GroupOf(col);
      const int64_t block = row * unpacked.blocks + col / kNestedBlockSize;
      float value = Level(encoding, unpacked.codes[index]);
      if (encoding.offset == Offset::kZeroPoint) value -= unpacked.offsets[group];
      value *= (nested ? unpacked.block_scales[block] : 1) * unpacked.scales[group];
      if (encoding.offset == Offset::kMin) {
        value -= (nested ? unpacked.block_mins[block] : 1) * unpacked.offsets[group];
      }
      out[index] = unpacked.row_scales[row] * value;
    }
  }
}

std::vector<float> Dequantize(const QuantizedMatrix& matrix, int num_inputs) {
  const std::span<const int32_t> inputs = matrix.input_columns();
  std::vector<float> values(static_cast<size_t>(matrix.rows()) * num_inputs);
  std::vector<float> stored(matrix.cols());
  UnpackedRows unpacked;
  for (int row = 0; row < matrix.rows(); ++row) {
    matrix.Unpack({row, 1}, {0, matrix.cols()}, unpacked);
    Decode(matrix.encoding(), unpacked, stored);
    for (int col = 0; col < matrix.cols(); ++col) {
      const int input = inputs.empty() ? col : inputs[col];
      if (input >= 0) values.at(static_cast<size_t>(row) * num_inputs + input) = stored[col];
    }
  }
  return values;
}

double BitsPerWeight(const Encoding& encoding, int cols) {
  const int num_terms = encoding.offset == Offset::kMin ? 2 : 1;
  const int group_bits =
      num_terms * ScaleBits(encoding) + (encoding.offset == Offset::kZeroPoint ? encoding.bits : 0);
  const int block_bits = encoding.scale_type == ScaleType::kNested ? num_terms * 16 : 0;
  return encoding.bits + static_cast<double>(group_bits) * encoding.NumGroups(cols) / cols +
         static_cast<double>(block_bits) / kNestedBlockSize;
}

}  // namespace baton
