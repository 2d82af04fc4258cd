#include "kernels/formats/slice.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kernels/formats/decode.h"

namespace baton {
namespace {

constexpr int kGatheredGroupSize = 32;

// Unpack takes ranges of columns that start on a multiple of this.
int ColumnAlignment(const Encoding& encoding) {
  if (encoding.scale_type == ScaleType::kNested) return kNestedBlockSize;
  return encoding.group_size == 0 ? 16 : encoding.group_size;
}

// A rectangle of the stored matrix.
class Window final : public QuantizedMatrix {
 public:
  Window(std::shared_ptr<const QuantizedMatrix> whole, Range rows, Range cols,
         std::vector<int32_t> input_columns)
      : QuantizedMatrix(whole->encoding(), rows.count, cols.count),
        whole_(std::move(whole)),
        first_row_(rows.first),
        first_col_(cols.first),
        input_columns_(std::move(input_columns)) {}

  std::span<const int32_t> input_columns() const override { return input_columns_; }

  void Unpack(Range rows, Range cols, UnpackedRows& out) const override {
    whole_->Unpack({first_row_ + rows.first, rows.count}, {first_col_ + cols.first, cols.count},
                   out);
  }

 private:
  const std::shared_ptr<const QuantizedMatrix> whole_;
  const int first_row_;
  const int first_col_;
  const std::vector<int32_t> input_columns_;
};

// Columns picked from a matrix. Each group of them comes from one of its groups.
struct Selection {
  Encoding encoding;
  std::vector<int32_t> columns;  // Ascending; padding repeats the one before.
  std::vector<int32_t> inputs;
};

// Picks the columns that have an input.
Selection Select(const Encoding& encoding, std::span<const int32_t> inputs) {
  Selection selection = {.encoding = encoding};
  if (encoding.group_size > 0) {
    selection.encoding.group_size = std::min(encoding.group_size, kGatheredGroupSize);
  }
  const auto pad = [&selection, multiple = ColumnAlignment(selection.encoding)] {
    while (selection.columns.size() % multiple != 0) {
      selection.columns.push_back(selection.columns.back());
      selection.inputs.push_back(-1);
    }
  };
  for (int col = 0; col < std::ssize(inputs); ++col) {
    if (encoding.group_size > 0 && col % encoding.group_size == 0) pad();
    if (inputs[col] < 0) continue;
    selection.columns.push_back(col);
    selection.inputs.push_back(inputs[col]);
  }
  pad();
  return selection;
}

// Not for nested scales.
class Gathered final : public QuantizedMatrix {
 public:
  Gathered(std::shared_ptr<const QuantizedMatrix> whole, Range rows, Selection selection)
      : QuantizedMatrix(selection.encoding, rows.count, static_cast<int>(selection.columns.size())),
        whole_(std::move(whole)),
        first_row_(rows.first),
        selection_(std::move(selection)) {}

  std::span<const int32_t> input_columns() const override { return selection_.inputs; }

  void Unpack(Range rows, Range cols, UnpackedRows& out) const override {
    const int32_t* columns = &selection_.columns[cols.first];
    const int alignment = ColumnAlignment(whole_->encoding());
    const int first = columns[0] / alignment * alignment;
    const int end = std::min(RoundUp(columns[cols.count - 1] + 1, alignment), whole_->cols());
    UnpackedRows from;
    whole_->Unpack({first_row_ + rows.first, rows.count}, {first, end - first}, from);

    out.Resize(encoding(), rows.count, cols.count);
    out.row_scales = from.row_scales;
    for (int64_t row = 0; row < rows.count; ++row) {
      const uint8_t* codes = &from.codes[row * from.cols];
      std::transform(columns, columns + cols.count, &out.codes[row * cols.count],
                     [codes, first](int32_t col) { return codes[col - first]; });
      for (int64_t group = 0; group < out.groups; ++group) {
        const int col = columns[group * encoding().group_size] - first;
        const int64_t source = row * from.groups + whole_->encoding().GroupOf(col);
        out.scales[row * out.groups + group] = from.scales[source];
        if (!out.offsets.empty()) out.offsets[row * out.groups + group] = from.offsets[source];
      }
    }
  }

 private:
  const std::shared_ptr<const QuantizedMatrix> whole_;
  const int first_row_;
  const Selection selection_;
};

// For each stored column, its index among `wanted`, or -1.
std::vector<int32_t> RenumberInputs(const QuantizedMatrix& matrix, Range wanted) {
  const std::span<const int32_t> original = matrix.input_columns();
  std::vector<int32_t> inputs(matrix.cols());
  for (int col = 0; col < matrix.cols(); ++col) {
    const int input = original.empty() ? col : original[col];
    inputs[col] = input >= wanted.first && input < wanted.end() ? input - wanted.first : -1;
  }
  return inputs;
}

// The narrowest range that Unpack takes and that has every column with an input.
Range CoveringRange(const Encoding& encoding, std::span<const int32_t> inputs) {
  const int size = static_cast<int>(inputs.size());
  int first = 0;
  int end = size;
  while (first < end && inputs[first] < 0) ++first;
  while (first < end && inputs[end - 1] < 0) --end;
  const int alignment = ColumnAlignment(encoding);
  first = first / alignment * alignment;
  return {first, std::min(RoundUp(end, alignment), size) - first};
}

bool IsIdentity(std::span<const int32_t> inputs) {
  for (int col = 0; col < std::ssize(inputs); ++col) {
    if (inputs[col] != col) return false;
  }
  return true;
}

}  // namespace

std::shared_ptr<const QuantizedMatrix> SliceMatrix(std::shared_ptr<const QuantizedMatrix> matrix,
                                                   Range rows, Range inputs) {
  const Encoding encoding = matrix->encoding();
  const std::vector<int32_t> renumbered = RenumberInputs(*matrix, inputs);
  const Range cols = CoveringRange(encoding, renumbered);
  if (!matrix->input_columns().empty() && encoding.scale_type != ScaleType::kNested) {
    Selection selection = Select(encoding, renumbered);
    const int count = static_cast<int>(selection.columns.size());
    if (count * BitsPerWeight(selection.encoding, count) <
        cols.count * BitsPerWeight(encoding, cols.count)) {
      return std::make_shared<Gathered>(std::move(matrix), rows, std::move(selection));
    }
  }
  std::vector<int32_t> kept(renumbered.begin() + cols.first, renumbered.begin() + cols.end());
  if (IsIdentity(kept)) kept.clear();
  return std::make_shared<Window>(std::move(matrix), rows, cols, std::move(kept));
}

}  // namespace baton
