#include "tests/kernels/support/device_array.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/log/check.h"
#include "kernels/float16.h"

namespace baton {
namespace {

constexpr uint8_t kPoison = 0xFF;

// Returns a view of `bytes`, which it fills.
WeightPart StorePart(const HostPart& part, std::vector<uint8_t>& bytes) {
  constexpr int kRowGap = 5;
  const HostMatrix& values = part.values;
  WeightPart stored{.dtype = part.dtype, .rows = values.rows, .row_stride = values.cols};
  if (part.layout == PartLayout::kStrided) stored.row_stride += kRowGap;
  if (part.layout == PartLayout::kTransposed) {
    stored.row_stride = 1;
    stored.col_stride = values.rows;
  }
  const int64_t last =
      (values.rows - 1) * stored.row_stride + (values.cols - 1) * stored.col_stride;
  const size_t offset = part.layout == PartLayout::kUnaligned ? 1 : 0;
  bytes.assign(offset + (last + 1) * SizeOf(part.dtype), kPoison);
  for (int row = 0; row < values.rows; ++row) {
    for (int col = 0; col < values.cols; ++col) {
      StoreElement(&bytes[offset], part.dtype, row * stored.row_stride + col * stored.col_stride,
                   values[row][col]);
    }
  }
  stored.data = &bytes[offset];
  return stored;
}

}  // namespace

DeviceBytes::DeviceBytes(Backend& backend, size_t size) : backend_(&backend), size_(size) {
  if (size == 0) return;
  absl::StatusOr<Buffer> buffer = backend.Allocate(size);
  CHECK_OK(buffer);
  buffer_ = *std::move(buffer);

  constexpr size_t kMaxPieceBytes = size_t{16} << 20;
  const std::vector<uint8_t> poison(std::min(size, kMaxPieceBytes), kPoison);
  for (size_t offset = 0; offset < size; offset += poison.size()) {
    backend.CopyToDevice(static_cast<uint8_t*>(data()) + offset, poison.data(),
                         std::min(poison.size(), size - offset));
  }
  backend.Synchronize();
}

void DeviceBytes::Write(const void* from, size_t size) {
  CHECK_LE(size, size_);
  if (size > 0) backend_->CopyToDevice(data(), from, size);
  backend_->Synchronize();
}

void DeviceBytes::Read(void* to, size_t size) const {
  CHECK_LE(size, size_);
  if (size > 0) backend_->CopyToHost(to, data(), size);
  backend_->Synchronize();
}

DeviceMatrix::DeviceMatrix(Backend& backend, DType dtype, int rows, int cols)
    : bytes_(backend, SizeOf(dtype) * rows * cols), view_{bytes_.data(), dtype, rows, cols} {}

DeviceMatrix::DeviceMatrix(Backend& backend, DType dtype, const HostMatrix& values)
    : DeviceMatrix(backend, dtype, values.rows, values.cols) {
  Write(values);
}

void DeviceMatrix::Write(const HostMatrix& values) {
  CHECK_EQ(values.cols, view_.cols);
  std::vector<uint8_t> bytes(view_.Top(values.rows).size_bytes());
  for (int64_t i = 0; i < std::ssize(values.values); ++i) {
    StoreElement(bytes.data(), view_.dtype, i, values.values[i]);
  }
  bytes_.Write(bytes.data(), bytes.size());
}

HostMatrix DeviceMatrix::Read() const {
  std::vector<uint8_t> bytes(view_.size_bytes());
  bytes_.Read(bytes.data(), bytes.size());
  HostMatrix matrix(view_.rows, view_.cols);
  for (int64_t i = 0; i < std::ssize(matrix.values); ++i) {
    matrix.values[i] = LoadElement(bytes.data(), view_.dtype, i);
  }
  return matrix;
}

LoadedWeight LoadParts(Backend& backend, std::span<const HostPart> parts, bool gated) {
  std::vector<std::vector<uint8_t>> files(parts.size());
  WeightSource source{.cols = parts.front().values.cols, .gated = gated};
  for (size_t i = 0; i < parts.size(); ++i) source.parts.push_back(StorePart(parts[i], files[i]));
  absl::StatusOr<LoadedWeight> loaded = backend.LoadWeight(source);
  CHECK_OK(loaded);
  return *std::move(loaded);
}

HostMatrix StackParts(const Backend& backend, std::span<const HostPart> parts) {
  HostMatrix stack(0, parts.front().values.cols);
  for (const HostPart& part : parts) {
    stack.rows += part.values.rows;
    for (const float value : part.values.values) stack.values.push_back(RoundTo(part.dtype, value));
  }
  return RoundTo(backend.activation_dtype(), std::move(stack));
}

}  // namespace baton
