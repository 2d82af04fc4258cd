#include "worker/quantize/workbench.h"

#include <numeric>

namespace baton {
namespace {

double Sum(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace

absl::StatusOr<Buffer> Device::Take(size_t bytes) {
  if (std::vector<Buffer>& spare = spare_[bytes]; !spare.empty()) {
    Buffer buffer = std::move(spare.back());
    spare.pop_back();
    return buffer;
  }
  if (absl::StatusOr<Buffer> buffer = backend_.Allocate(bytes); buffer.ok()) return buffer;
  backend_.Synchronize();
  spare_.clear();
  return backend_.Allocate(bytes);
}

Workbench::~Workbench() {
  for (auto& [buffer, bytes] : held_) device_.GiveBack(std::move(buffer), bytes);
}

absl::StatusOr<void*> Workbench::Allocate(size_t bytes) {
  ABSL_ASSIGN_OR_RETURN(Buffer buffer, device_.Take(bytes));
  return held_.emplace_back(std::move(buffer), bytes).first.get();
}

absl::StatusOr<View> Workbench::Empty(int rows, int cols, DType dtype) {
  Matrix matrix = {nullptr, dtype, rows, cols};
  ABSL_ASSIGN_OR_RETURN(matrix.data, Allocate(matrix.size_bytes()));
  return View::Of(matrix);
}

absl::StatusOr<View> Workbench::Zeros(int rows, int cols) {
  ABSL_ASSIGN_OR_RETURN(const View matrix, Empty(rows, cols));
  backend().Zero(matrix.data, matrix.size() * sizeof(float));
  return matrix;
}

absl::StatusOr<View> Workbench::Upload(const WeightPart& part, int cols,
                                       const std::vector<float>& row_scales) {
  ABSL_ASSIGN_OR_RETURN(const View floats, Empty(part.rows, cols));
  Workbench scratch(device_);
  ABSL_ASSIGN_OR_RETURN(const float* scales, scratch.Upload(row_scales));
  ABSL_ASSIGN_OR_RETURN(View stored, scratch.Empty(part.rows, cols, part.dtype));
  stored.row_stride = part.row_stride;
  stored.col_stride = part.col_stride;
  backend().CopyToDevice(stored.data, part.data, stored.size() * SizeOf(part.dtype));
  Run(CopyArgs{.out = floats, .in = stored, .row_scales = scales});
  return floats;
}

absl::StatusOr<std::vector<float>> Workbench::RowDots(const View& a, const View& b) {
  Workbench scratch(device_);
  ABSL_ASSIGN_OR_RETURN(const View sums, scratch.Empty(a.rows, 1));
  Run(DotArgs{sums, a, b});
  return Read(sums.floats(), a.rows);
}

absl::StatusOr<double> Workbench::OutputEnergy(const View& matrix, const View& gram) {
  Workbench scratch(device_);
  ABSL_ASSIGN_OR_RETURN(const View product, scratch.Empty(matrix.rows, matrix.cols));
  Multiply({.out = product, .left = matrix, .right = gram, .approximate = true});
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> sums, RowDots(matrix, product));
  return Sum(sums);
}

absl::StatusOr<Energy> Workbench::Measure(const View& matrix, const View& gram) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> squares, RowDots(matrix, matrix));
  if (gram.data == nullptr) return Energy{Sum(squares)};
  ABSL_ASSIGN_OR_RETURN(const double outputs, OutputEnergy(matrix, gram));
  return Energy{Sum(squares), outputs};
}

}  // namespace baton
