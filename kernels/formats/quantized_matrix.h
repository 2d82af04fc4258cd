// A quantized matrix in host memory, in whatever packing its file has. Back ends unpack it a few
// rows at a time, and pack those as their kernels want.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/formats/encoding.h"

namespace baton {

struct Range {
  int first = 0;
  int count = 0;

  constexpr int end() const { return first + count; }
  friend bool operator==(const Range&, const Range&) = default;
};

// The terms of encoding.h's formula for some rows and columns, row-major and one number each. A
// term that the encoding lacks is empty.
struct UnpackedRows {
  // Sizes every array, keeping its memory.
  void Resize(const Encoding& encoding, int num_rows, int num_cols) {
    rows = num_rows;
    cols = num_cols;
    groups = encoding.NumGroups(cols);
    blocks = encoding.scale_type == ScaleType::kNested ? cols / kNestedBlockSize : 0;
    const auto size = [this](int per_row) { return static_cast<size_t>(rows) * per_row; };
    codes.resize(size(cols));
    scales.resize(size(groups));
    offsets.resize(size(encoding.offset == Offset::kNone ? 0 : groups));
    block_scales.resize(size(blocks));
    block_mins.resize(size(encoding.offset == Offset::kMin ? blocks : 0));
    row_scales.assign(rows, 1);
  }

  int rows = 0;
  int cols = 0;
  int groups = 0;                   // Per row.
  int blocks = 0;                   // Per row.
  std::vector<uint8_t> codes;       // [rows][cols]
  std::vector<float> scales;        // [rows][groups]
  std::vector<float> offsets;       // [rows][groups]; zero points or mins.
  std::vector<float> block_scales;  // [rows][blocks]
  std::vector<float> block_mins;    // [rows][blocks]
  std::vector<float> row_scales;    // [rows]
};

// Immutable, and safe from any thread. It may refer to a mapped file, which must outlive it.
class QuantizedMatrix {
 public:
  virtual ~QuantizedMatrix() = default;

  const Encoding& encoding() const { return encoding_; }
  int rows() const { return rows_; }
  // Stored columns: a multiple of 16, and of kNestedBlockSize if the scales are nested.
  int cols() const { return cols_; }

  // Empty if stored column i multiplies input i. Otherwise the input of each stored column, or -1
  // where it multiplies zero. This expresses columns that were sorted by group, and slices that
  // cut through a group.
  virtual std::span<const int32_t> input_columns() const { return {}; }

  // `cols` starts on the edge of a group and of a nested block, and ends on one or at cols(). If
  // the whole row is one group, any multiples of 16 will do.
  virtual void Unpack(Range rows, Range cols, UnpackedRows& out) const = 0;

 protected:
  QuantizedMatrix(const Encoding& encoding, int rows, int cols)
      : encoding_(encoding), rows_(rows), cols_(cols) {}

 private:
  Encoding encoding_;
  int rows_;
  int cols_;
};

}  // namespace baton
