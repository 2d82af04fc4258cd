#include "kernels/formats/ggml.h"

#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "kernels/formats/ggml_blocks.h"

namespace baton {
namespace {

template <typename Block>
void UnpackRow(const uint8_t* blocks, int row, UnpackedRows& out) {
  constexpr Encoding kEncoding = Block::kEncoding;
  constexpr int kGroups = Block::kSize / kEncoding.group_size;
  constexpr bool kNested = kEncoding.scale_type == ScaleType::kNested;
  constexpr bool kHasMins = kEncoding.offset == Offset::kMin;
  const size_t count = out.cols / Block::kSize;
  uint8_t* const codes = out.codes.data();
  float* const scales = out.scales.data();
  float* const mins = out.offsets.data();
  float* const block_scales = out.block_scales.data();
  float* const block_mins = out.block_mins.data();
  for (size_t i = 0; i < count; ++i) {
    const size_t index = row * count + i;
    const auto& block = *reinterpret_cast<const Block*>(blocks + i * sizeof(Block));
    block.Unpack({.codes = codes + index * Block::kSize,
                  .scales = scales + index * kGroups,
                  .mins = kHasMins ? mins + index * kGroups : nullptr,
                  .block_scale = kNested ? block_scales + index : nullptr,
                  .block_min = kNested && kHasMins ? block_mins + index : nullptr});
  }
}

constexpr GgmlType Plain(uint32_t id, std::string_view name, DType dtype) {
  return {.id = id, .name = name, .block_bytes = static_cast<int>(SizeOf(dtype)), .plain = dtype};
}

template <typename Block>
constexpr GgmlType Quantized(uint32_t id, std::string_view name) {
  static_assert(alignof(Block) == 1);
  return {.id = id,
          .name = name,
          .block_size = Block::kSize,
          .block_bytes = sizeof(Block),
          .encoding = Block::kEncoding,
          .unpack = UnpackRow<Block>};
}

constexpr GgmlType kTypes[] = {
    Plain(0, "F32", DType::kF32),         Plain(1, "F16", DType::kF16),
    Plain(30, "BF16", DType::kBF16),      Quantized<ggml::Q4_0>(2, "Q4_0"),
    Quantized<ggml::Q4_1>(3, "Q4_1"),     Quantized<ggml::Q5_0>(6, "Q5_0"),
    Quantized<ggml::Q5_1>(7, "Q5_1"),     Quantized<ggml::Q8_0>(8, "Q8_0"),
    Quantized<ggml::Q2K>(10, "Q2_K"),     Quantized<ggml::Q3K>(11, "Q3_K"),
    Quantized<ggml::Q4K>(12, "Q4_K"),     Quantized<ggml::Q5K>(13, "Q5_K"),
    Quantized<ggml::Q6K>(14, "Q6_K"),     Quantized<ggml::Iq4Nl>(20, "IQ4_NL"),
    Quantized<ggml::Iq4Xs>(23, "IQ4_XS"), Quantized<ggml::Mxfp4>(39, "MXFP4"),
};

constexpr std::pair<uint32_t, std::string_view> kOtherTypes[] = {
    {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"},
    {21, "IQ3_S"}, {22, "IQ2_S"}, {24, "I8"},      {25, "I16"},    {26, "I32"},     {27, "I64"},
    {28, "F64"},   {29, "IQ1_M"}, {34, "TQ1_0"},   {35, "TQ2_0"},  {40, "NVFP4"},   {41, "Q1_0"},
};

class GgmlMatrix final : public QuantizedMatrix {
 public:
  GgmlMatrix(const GgmlType& type, const void* data, int rows, int cols, int interleaved_head_dim)
      : QuantizedMatrix(type.encoding, rows, cols),
        type_(type),
        data_(static_cast<const uint8_t*>(data)),
        interleaved_head_dim_(interleaved_head_dim) {}

  void Unpack(Range row_range, Range col_range, UnpackedRows& out) const override {
    CHECK(row_range.first >= 0 && row_range.end() <= rows());
    CHECK(col_range.first >= 0 && col_range.end() <= cols());
    CHECK(col_range.first % type_.block_size == 0 && col_range.count % type_.block_size == 0);
    out.Resize(encoding(), row_range.count, col_range.count);
    const uint8_t* first_block = data_ + type_.RowBytes(col_range.first);
    const size_t row_bytes = type_.RowBytes(cols());
    for (int i = 0; i < row_range.count; ++i) {
      const int stored_row = InterleavedRow(row_range.first + i, interleaved_head_dim_);
      type_.unpack(first_block + stored_row * row_bytes, i, out);
    }
  }

 private:
  const GgmlType& type_;
  const uint8_t* const data_;
  const int interleaved_head_dim_;
};

}  // namespace

const GgmlType* FindGgmlType(uint32_t id) {
  for (const GgmlType& type : kTypes) {
    if (type.id == id) return &type;
  }
  return nullptr;
}

std::string GgmlTypeName(uint32_t id) {
  if (const GgmlType* type = FindGgmlType(id)) return std::string(type->name);
  for (const auto& [other_id, name] : kOtherTypes) {
    if (other_id == id) return std::string(name);
  }
  return absl::StrCat("number ", id);
}

std::string SupportedGgmlTypes() {
  std::string names;
  for (const GgmlType& type : kTypes) absl::StrAppend(&names, names.empty() ? "" : ", ", type.name);
  return names;
}

std::shared_ptr<const QuantizedMatrix> MakeGgmlMatrix(const GgmlType& type, const void* data,
                                                      int rows, int cols,
                                                      int interleaved_head_dim) {
  CHECK(type.unpack != nullptr && cols % type.block_size == 0);
  CHECK(interleaved_head_dim == 0 ||
        (interleaved_head_dim % 2 == 0 && rows % interleaved_head_dim == 0));
  return std::make_shared<GgmlMatrix>(type, data, rows, cols, interleaved_head_dim);
}

}  // namespace baton
