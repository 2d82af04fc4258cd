// A quantized matrix as safetensors checkpoints have it: codes, scales and zero points in arrays of
// their own, at any alignment. An importer says where they lie, and this unpacks them.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/formats/encoding.h"
#include "kernels/formats/quantized_matrix.h"

namespace baton {

// Codes have 4 or 8 bits, and fill a byte or a 32-bit word from its low end.
enum class CodeOrder : uint8_t {
  kRowMajor,  // [rows][cols]
  kGptq,      // Words of adjacent columns: [cols / codes per word][rows].
  kAwq,       // Words of eight rows, in the order 0 2 4 6 1 3 5 7: [cols][rows / 8].
};

struct PackedCodes {
  const void* data = nullptr;
  CodeOrder order = CodeOrder::kRowMajor;
  int64_t stride_bytes = 0;  // Of the first index.
};

struct PackedScales {
  const void* data = nullptr;
  // The encoding's type, or one that it holds exactly. Not kNested.
  ScaleType type = ScaleType::kF16;
  int rows_per_scale = 1;
  // In scales.
  int64_t row_stride = 0;
  int64_t group_stride = 1;
  // In the tiles that Blackwell's tensor cores read: 128 rows by 4 groups, as [32][4][4] with the
  // row's remainder by 32 first. `row_stride` is still the number of groups in a padded row.
  bool tiled = false;
};

// As wide as the codes, in words that hold adjacent rows; in AWQ's order if the codes are.
struct PackedZeroPoints {
  const void* data = nullptr;
  // In words.
  int64_t row_stride = 0;
  int64_t group_stride = 1;
  // Is added to each word, with wrapping, before it is taken apart.
  uint32_t word_addend = 0;
  // Instead, each is a signed byte that counts from the middle code, and strides are in bytes.
  bool signed_bytes = false;
};

struct PackedTensors {
  Encoding encoding;  // Without mins or nested scales.
  int rows = 0;
  int cols = 0;
  PackedCodes codes;
  PackedScales scales;
  PackedZeroPoints zero_points;
  float global_scale = 1;
  // Empty, or the columns of `codes` in the order of their groups.
  std::vector<int32_t> column_order;
};

// The arrays must outlive the matrix.
std::shared_ptr<const QuantizedMatrix> MakePackedMatrix(PackedTensors tensors);

}  // namespace baton
