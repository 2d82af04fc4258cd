#include "kernels/formats/fp8_rounding.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "kernels/float16.h"
#include "kernels/formats/group_rounding.h"
#include "kernels/formats/named_encodings.h"
#include "kernels/formats/small_float.h"

namespace baton {
namespace {

template <float (*kToFloat)(uint16_t)>
void Widen(const char* __restrict halves, int64_t count, float* __restrict values) {
  for (int64_t i = 0; i < count; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, halves + i * sizeof(bits), sizeof(bits));
    values[i] = kToFloat(bits);
  }
}

void ReadRow(const WeightPart& plain, int64_t row, std::span<float> values) {
  const char* first =
      static_cast<const char*>(plain.data) + row * plain.row_stride * SizeOf(plain.dtype);
  const int64_t count = std::ssize(values);
  if (plain.col_stride != 1) {
    for (int64_t i = 0; i < count; ++i) {
      values[i] = LoadElement(first, plain.dtype, i * plain.col_stride);
    }
  } else if (plain.dtype == DType::kBF16) {
    Widen<Bf16ToFloat>(first, count, values.data());
  } else if (plain.dtype == DType::kF16) {
    Widen<HalfToFloat>(first, count, values.data());
  } else {
    std::memcpy(values.data(), first, values.size_bytes());
  }
}

float LargestMagnitude(std::span<const float> values) {
  // Magnitudes order as their bits do, and an integer maximum may be vectorized.
  int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<int32_t>(value) & 0x7FFFFFFF);
  }
  return std::bit_cast<float>(largest);
}

void RoundRow(const float* __restrict values, float scale, int count, uint8_t* __restrict codes) {
  for (int i = 0; i < count; ++i) codes[i] = FloatToE4M3(values[i] / scale);
}

class RoundedMatrix final : public QuantizedMatrix {
 public:
  RoundedMatrix(WeightPart plain, int cols)
      : QuantizedMatrix(kFp8Encoding, plain.rows, cols), plain_(std::move(plain)) {}

  void Unpack(Range rows, Range cols, UnpackedRows& out) const override {
    out.Resize(encoding(), rows.count, cols.count);
    std::vector<float> values(this->cols());
    for (int64_t i = 0; i < rows.count; ++i) {
      ReadRow(plain_, rows.first + i, values);
      const float scale = LargestMagnitude(values) / kMaxE4M3;
      out.scales[i] = std::max(scale, std::numeric_limits<float>::min());
      RoundRow(&values[cols.first], out.scales[i], cols.count, &out.codes[i * cols.count]);
    }
  }

 private:
  const WeightPart plain_;
};

}  // namespace

std::shared_ptr<const QuantizedMatrix> RoundToFp8(const WeightPart& plain, int cols) {
  return std::make_shared<RoundedMatrix>(plain, cols);
}

}  // namespace baton
