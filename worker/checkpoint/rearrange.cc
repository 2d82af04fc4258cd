#include "worker/checkpoint/rearrange.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "absl/log/check.h"
#include "kernels/float16.h"
#include "kernels/formats/decode.h"

namespace baton {
namespace {

class PickedRows final : public QuantizedMatrix {
 public:
  PickedRows(std::shared_ptr<const QuantizedMatrix> whole, std::vector<int> rows)
      : QuantizedMatrix(whole->encoding(), static_cast<int>(rows.size()), whole->cols()),
        whole_(std::move(whole)),
        picked_(std::move(rows)) {}

  std::span<const int32_t> input_columns() const override { return whole_->input_columns(); }

  void Unpack(Range rows, Range cols, UnpackedRows& out) const override {
    out.Resize(encoding(), rows.count, cols.count);
    UnpackedRows one;
    for (int i = 0; i < rows.count; ++i) {
      whole_->Unpack({picked_[rows.first + i], 1}, cols, one);
      const auto place = [i](const auto& from, auto& to) {
        std::ranges::copy(from, to.begin() + i * std::ssize(from));
      };
      place(one.codes, out.codes);
      place(one.scales, out.scales);
      place(one.offsets, out.offsets);
      place(one.block_scales, out.block_scales);
      place(one.block_mins, out.block_mins);
      place(one.row_scales, out.row_scales);
    }
  }

 private:
  const std::shared_ptr<const QuantizedMatrix> whole_;
  const std::vector<int> picked_;
};

}  // namespace

WeightPart PickRows(const WeightPart& part, int cols, std::vector<int> rows, PartStorage& storage) {
  WeightPart picked = part;
  picked.rows = static_cast<int>(rows.size());
  if (part.quantized != nullptr) {
    picked.quantized = std::make_shared<PickedRows>(part.quantized, std::move(rows));
    return picked;
  }
  if (part.data == nullptr) return picked;  // Random rows have no order.
  CHECK_EQ(part.col_stride, 1);
  const size_t size = SizeOf(part.dtype);
  std::vector<std::byte>& copy = storage.emplace_back(size * rows.size() * cols);
  for (size_t i = 0; i < rows.size(); ++i) {
    std::memcpy(&copy[size * i * cols],
                static_cast<const std::byte*>(part.data) + size * rows[i] * part.row_stride,
                size * cols);
  }
  picked.data = copy.data();
  picked.row_stride = cols;
  return picked;
}

WeightPart MakePlain(const WeightPart& part, int cols, DType dtype, PartStorage& storage) {
  if (part.quantized == nullptr) return part;
  const std::vector<float> values = Dequantize(*part.quantized, cols);
  std::vector<std::byte>& copy = storage.emplace_back(values.size() * SizeOf(dtype));
  for (int64_t i = 0; i < std::ssize(values); ++i) StoreElement(copy.data(), dtype, i, values[i]);
  return {.data = copy.data(), .dtype = dtype, .rows = part.rows, .row_stride = cols};
}

}  // namespace baton
