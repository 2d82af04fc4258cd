#include "kernels/formats/packed_matrix.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "kernels/float16.h"
#include "kernels/formats/small_float.h"

namespace baton {
namespace {

// Lines of a transposed array that are fetched ahead. They are a page or more apart, which no
// hardware prefetcher follows.
constexpr int kPrefetchLines = 16;

template <typename T>
T Load(const void* array, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

// The field of an AWQ word that holds a row.
int AwqField(int row) { return row % 8 / 2 + row % 2 * 4; }

void ExpandCodes(const uint8_t* __restrict packed, int bits, int count, uint8_t* __restrict codes) {
  if (bits == 8) {
    std::memcpy(codes, packed, count);
    return;
  }
  for (int64_t i = 0; i < count / 2; ++i) {
    codes[2 * i] = packed[i] & 15;
    codes[2 * i + 1] = packed[i] >> 4;
  }
}

void ExtractNibbles(const uint32_t* __restrict words, int field, int count,
                    uint8_t* __restrict codes) {
  for (int i = 0; i < count; ++i) codes[i] = (words[i] >> (4 * field)) & 15;
}

void GatherCodes(const uint8_t* __restrict from, const int32_t* __restrict columns, int count,
                 uint8_t* __restrict codes) {
  for (int i = 0; i < count; ++i) codes[i] = from[columns[i]];
}

// A rectangle of an array of words, turned so that each of its columns is contiguous.
class TransposedWords {
 public:
  TransposedWords(const PackedCodes& codes, Range lines, Range columns)
      // The padding keeps the columns out of each other's cache sets.
      : stride_(lines.count + 16),
        words_(std::make_unique_for_overwrite<uint32_t[]>(stride_ * columns.count)) {
    const int64_t line_bytes = codes.stride_bytes;
    const char* line = static_cast<const char*>(codes.data) + lines.first * line_bytes +
                       columns.first * sizeof(uint32_t);
    for (int i = 0; i < lines.count; ++i, line += line_bytes) {
      if (i + kPrefetchLines < lines.count) __builtin_prefetch(line + kPrefetchLines * line_bytes);
      for (int j = 0; j < columns.count; ++j) words_[j * stride_ + i] = Load<uint32_t>(line, j);
    }
  }

  const uint32_t* column(int index) const { return &words_[index * stride_]; }

 private:
  const int64_t stride_;
  const std::unique_ptr<uint32_t[]> words_;
};

// Fills `out`, [rows.count][cols.count], in the file's order of columns.
void ReadCodes(const PackedCodes& codes, int bits, Range rows, Range cols, uint8_t* out) {
  if (codes.order == CodeOrder::kRowMajor) {
    const uint8_t* first = static_cast<const uint8_t*>(codes.data) + cols.first * bits / 8;
    for (int64_t i = 0; i < rows.count; ++i) {
      ExpandCodes(first + (rows.first + i) * codes.stride_bytes, bits, cols.count,
                  out + i * cols.count);
    }
  } else if (codes.order == CodeOrder::kGptq) {
    const int per_word = 32 / bits;
    const TransposedWords words(codes, {cols.first / per_word, cols.count / per_word}, rows);
    for (int i = 0; i < rows.count; ++i) {
      ExpandCodes(reinterpret_cast<const uint8_t*>(words.column(i)), bits, cols.count,
                  out + int64_t{i} * cols.count);
    }
  } else {
    const int first_word = rows.first / 8;
    const TransposedWords words(codes, cols, {first_word, CeilDiv(rows.end(), 8) - first_word});
    for (int i = 0; i < rows.count; ++i) {
      const int row = rows.first + i;
      ExtractNibbles(words.column(row / 8 - first_word), AwqField(row), cols.count,
                     out + int64_t{i} * cols.count);
    }
  }
}

// Fills `out`, [rows.count][groups.count].
template <typename Stored, typename ToFloat>
void ReadScalesAs(const PackedScales& scales, Range rows, Range groups, float* out,
                  ToFloat to_float) {
  for (int64_t row = rows.first; row < rows.end(); ++row) {
    const int64_t start =
        scales.tiled ? row / 128 * 128 * scales.row_stride + row % 32 * 16 + row % 128 / 32 * 4
                     : row / scales.rows_per_scale * scales.row_stride;
    for (int64_t group = groups.first; group < groups.end(); ++group) {
      const int64_t step = scales.tiled ? group / 4 * 512 + group % 4 : group * scales.group_stride;
      *out++ = to_float(Load<Stored>(scales.data, start + step));
    }
  }
}

void ReadScales(const PackedScales& scales, Range rows, Range groups, float* out) {
  const ScaleType type = scales.type;
  if (type == ScaleType::kF32) {
    ReadScalesAs<float>(scales, rows, groups, out, [](float x) { return x; });
  } else if (type == ScaleType::kF16) {
    ReadScalesAs<uint16_t>(scales, rows, groups, out, [](uint16_t x) { return F16ToFloat(x); });
  } else if (type == ScaleType::kBF16) {
    ReadScalesAs<uint16_t>(scales, rows, groups, out, [](uint16_t x) { return Bf16ToFloat(x); });
  } else if (type == ScaleType::kE4M3) {
    ReadScalesAs<uint8_t>(scales, rows, groups, out, [](uint8_t x) { return E4M3ToFloat(x); });
  } else {
    ReadScalesAs<uint8_t>(scales, rows, groups, out, [](uint8_t x) { return E8M0ToFloat(x); });
  }
}

void ReadSignedZeroPoints(const PackedTensors& tensors, Range rows, Range groups, float* out) {
  const PackedZeroPoints& zeros = tensors.zero_points;
  const int middle = 1 << (tensors.encoding.bits - 1);
  for (int row = rows.first; row < rows.end(); ++row) {
    for (int group = groups.first; group < groups.end(); ++group) {
      const int64_t index = row * zeros.row_stride + group * zeros.group_stride;
      *out++ = static_cast<float>(middle + Load<int8_t>(zeros.data, index));
    }
  }
}

void ReadZeroPoints(const PackedTensors& tensors, Range rows, Range groups, float* out) {
  const PackedZeroPoints& zeros = tensors.zero_points;
  if (zeros.signed_bytes) {
    ReadSignedZeroPoints(tensors, rows, groups, out);
    return;
  }
  const int bits = tensors.encoding.bits;
  const int per_word = 32 / bits;
  for (int row = rows.first; row < rows.end(); ++row) {
    const int field = tensors.codes.order == CodeOrder::kAwq ? AwqField(row) : row % per_word;
    const int64_t start = row / per_word * zeros.row_stride;
    for (int group = groups.first; group < groups.end(); ++group) {
      const uint32_t word =
          Load<uint32_t>(zeros.data, start + group * zeros.group_stride) + zeros.word_addend;
      *out++ = static_cast<float>((word >> (field * bits)) & ((1U << bits) - 1));
    }
  }
}

class PackedMatrix final : public QuantizedMatrix {
 public:
  explicit PackedMatrix(PackedTensors tensors)
      : QuantizedMatrix(tensors.encoding, tensors.rows, tensors.cols),
        tensors_(std::move(tensors)) {}

  std::span<const int32_t> input_columns() const override { return tensors_.column_order; }

  void Unpack(Range rows, Range cols, UnpackedRows& out) const override {
    out.Resize(encoding(), rows.count, cols.count);
    if (tensors_.column_order.empty()) {
      ReadCodes(tensors_.codes, encoding().bits, rows, cols, out.codes.data());
    } else {
      ReadSortedCodes(rows, cols, out.codes.data());
    }
    const Range groups = {encoding().GroupOf(cols.first), out.groups};
    ReadScales(tensors_.scales, rows, groups, out.scales.data());
    if (!out.offsets.empty()) ReadZeroPoints(tensors_, rows, groups, out.offsets.data());
    std::ranges::fill(out.row_scales, tensors_.global_scale);
  }

 private:
  void ReadSortedCodes(Range rows, Range cols, uint8_t* out) const {
    const int64_t width = tensors_.cols;
    const auto whole_rows = std::make_unique_for_overwrite<uint8_t[]>(rows.count * width);
    ReadCodes(tensors_.codes, encoding().bits, rows, {0, tensors_.cols}, whole_rows.get());
    for (int64_t i = 0; i < rows.count; ++i) {
      GatherCodes(&whole_rows[i * width], &tensors_.column_order[cols.first], cols.count,
                  out + i * cols.count);
    }
  }

  const PackedTensors tensors_;
};

}  // namespace

std::shared_ptr<const QuantizedMatrix> MakePackedMatrix(PackedTensors tensors) {
  return std::make_shared<PackedMatrix>(std::move(tensors));
}

}  // namespace baton
