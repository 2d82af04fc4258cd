// The layout of a weight on the CPU, which is the same for every instruction set.
//
// The rows are cut into panels of 32, each stored as [cols][32] and padded with zeros. A product
// then reads a panel front to back, a cache line of 16-bit values per input feature, and every
// vector lane sums one output by itself. The layout suits one token and a thousand alike.
//
// A panel has a low and a high half. They are consecutive rows or, in a gated weight, 16 gate rows
// and the 16 rows that they gate, so that both meet in the same vector lanes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/tensor.h"

namespace baton::cpu {

inline constexpr int kPanelRows = 32;
inline constexpr int kHalfPanelRows = kPanelRows / 2;

constexpr int NumPanels(const Weight& weight) { return CeilDiv(weight.rows, kPanelRows); }

// The weight row that is row `index` of `panel`, or -1 for padding.
constexpr int WeightRowAt(const Weight& weight, bool gated, int panel, int index) {
  if (!gated) {
    const int row = panel * kPanelRows + index;
    return row < weight.rows ? row : -1;
  }
  const int num_outputs = weight.rows / 2;
  const int output = panel * kHalfPanelRows + index % kHalfPanelRows;
  return output < num_outputs ? output + index / kHalfPanelRows * num_outputs : -1;
}

// Where row `index` of `panel` starts, in elements; its columns lie kPanelRows apart. In bfloat16
// the halves alternate, so that a shift and a mask widen one loaded vector into both.
constexpr int64_t PanelRowOffset(const Weight& weight, int panel, int index) {
  const int interleaved = index % kHalfPanelRows * 2 + index / kHalfPanelRows;
  return int64_t{panel} * kPanelRows * weight.cols +
         (weight.dtype == DType::kBF16 ? interleaved : index);
}

// The rows of all the parts, unless no weight can have that many.
absl::StatusOr<int> CountRows(const WeightSource& source);

// A row of the stacked parts, as a row of one of them.
struct PartRow {
  const WeightPart* part;
  int row;
};

PartRow FindRow(const WeightSource& source, int weight_row);

inline DType PlainType(const WeightPart& part, DType random_dtype) {
  return part.data == nullptr ? random_dtype : part.dtype;
}

// Writes `count` columns of a row of a plain part, from `first_col` on, kPanelRows elements apart.
void PackRow(const WeightSource& source, int weight_row, int first_col, int count, DType dtype,
             char* to);

// Lays out `source` in the type of its parts, or in float if they differ, so no value is rounded.
// Random parts count as `random_dtype`.
absl::StatusOr<LoadedWeight> PackWeight(const WeightSource& source, DType random_dtype,
                                        ThreadPool& pool);

// Adds one row of a weight that is not gated to out[0, weight.cols).
void AddWeightRow(const Weight& weight, int row, float* out);

}  // namespace baton::cpu
