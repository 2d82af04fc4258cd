#include "kernels/cpu/panels.h"

#include <algorithm>
#include <cstring>
#include <numbers>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/host.h"
#include "kernels/float16.h"
#include "kernels/sampling_noise.h"

namespace baton::cpu {
namespace {

// Columns packed at a time: few enough that the lines being filled stay in the L1 cache.
constexpr int kPackCols = 128;

// Uniform, with the standard deviation kRandomWeightStddev.
float RandomWeight(uint64_t seed, int64_t index) {
  constexpr float kBound = kRandomWeightStddev * std::numbers::sqrt3_v<float>;
  return static_cast<float>(static_cast<int32_t>(SplitMix(seed, index))) * 0x1p-31F * kBound;
}

template <size_t kBytes>
void CopyToPanel(const char* from, int64_t from_stride, int count, char* to) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * kPanelRows * kBytes, from + i * from_stride * kBytes, kBytes);
  }
}

void PackPanel(const WeightSource& source, const Weight& weight, int panel, char* storage) {
  for (int col = 0; col < weight.cols; col += kPackCols) {
    for (int index = 0; index < kPanelRows; ++index) {
      const int row = WeightRowAt(weight, source.gated, panel, index);
      if (row < 0) continue;
      const int64_t offset = PanelRowOffset(weight, panel, index) + int64_t{col} * kPanelRows;
      PackRow(source, row, col, std::min(kPackCols, weight.cols - col), weight.dtype,
              storage + offset * SizeOf(weight.dtype));
    }
  }
}

}  // namespace

absl::StatusOr<int> CountRows(const WeightSource& source) {
  int rows = 0;
  for (const WeightPart& part : source.parts) rows += part.rows;
  if (rows <= 0 || source.cols <= 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("a weight of ", rows, " by ", source.cols, " is empty"));
  }
  if (source.gated && rows % 2 != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("a gated weight needs an even number of rows, not ", rows));
  }
  return rows;
}

PartRow FindRow(const WeightSource& source, int weight_row) {
  const WeightPart* part = source.parts.data();
  for (; weight_row >= part->rows; ++part) weight_row -= part->rows;
  return {part, weight_row};
}

void PackRow(const WeightSource& source, int weight_row, int first_col, int count, DType dtype,
             char* to) {
  const auto [part, row] = FindRow(source, weight_row);
  if (part->data == nullptr) {
    const int64_t first = int64_t{row} * source.cols + first_col;
    for (int i = 0; i < count; ++i) {
      StoreElement(to, dtype, i * kPanelRows, RandomWeight(part->random_seed, first + i));
    }
    return;
  }
  const char* from = static_cast<const char*>(part->data) +
                     (row * part->row_stride + first_col * part->col_stride) * SizeOf(part->dtype);
  if (part->dtype != dtype) {
    for (int i = 0; i < count; ++i) {
      StoreElement(to, dtype, i * kPanelRows, LoadElement(from, part->dtype, i * part->col_stride));
    }
  } else if (dtype == DType::kF32) {
    CopyToPanel<4>(from, part->col_stride, count, to);
  } else {
    CopyToPanel<2>(from, part->col_stride, count, to);
  }
}

absl::StatusOr<LoadedWeight> PackWeight(const WeightSource& source, DType random_dtype,
                                        ThreadPool& pool) {
  ABSL_ASSIGN_OR_RETURN(const int rows, CountRows(source));
  Weight weight{
      .dtype = PlainType(source.parts.front(), random_dtype), .rows = rows, .cols = source.cols};
  for (const WeightPart& part : source.parts) {
    if (PlainType(part, random_dtype) != weight.dtype) weight.dtype = DType::kF32;
  }

  const size_t size_bytes = SizeOf(weight.dtype) * NumPanels(weight) * kPanelRows * weight.cols;
  ABSL_ASSIGN_OR_RETURN(Buffer storage, MapMemory(size_bytes));
  weight.data = storage.get();
  pool.ParallelFor(NumPanels(weight), [&](int panel, int /*thread*/) {
    PackPanel(source, weight, panel, static_cast<char*>(storage.get()));
  });
  return LoadedWeight{.weight = weight, .storage = std::move(storage), .size_bytes = size_bytes};
}

void AddWeightRow(const Weight& weight, int row, float* out) {
  CHECK(row >= 0 && row < weight.rows) << "row " << row << " of a table of " << weight.rows;
  const int64_t start = PanelRowOffset(weight, row / kPanelRows, row % kPanelRows);
  for (int64_t col = 0; col < weight.cols; ++col) {
    out[col] += LoadElement(weight.data, weight.dtype, start + col * kPanelRows);
  }
}

}  // namespace baton::cpu
