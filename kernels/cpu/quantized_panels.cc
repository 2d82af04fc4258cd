#include "kernels/cpu/quantized_panels.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/host.h"
#include "kernels/float16.h"
#include "kernels/formats/small_float.h"

namespace baton::cpu {
namespace {

bool HasKernel(const Encoding& encoding) {
  const int group = encoding.group_size;
  if (group < 0 || (group != 16 && group % kBlockCols != 0)) return false;
  if (encoding.codebook != Codebook::kInteger) {
    return encoding.offset == Offset::kNone &&
           encoding.bits == (encoding.codebook == Codebook::kE4M3 ? 8 : 4);
  }
  if (group == 16 && encoding.offset != Offset::kNone) return encoding.bits == 2;
  return encoding.bits >= 2 && encoding.bits <= 8 && encoding.bits != 7;
}

absl::Status CheckPart(const WeightPart& part, int cols) {
  const QuantizedMatrix& matrix = *part.quantized;
  const Encoding& encoding = matrix.encoding();
  if (!HasKernel(encoding)) {
    return absl::InvalidArgumentError(absl::StrCat("the CPU back end has no kernel for these ",
                                                   encoding.bits, "-bit codes in groups of ",
                                                   encoding.group_size));
  }
  const std::span<const int32_t> inputs = matrix.input_columns();
  const bool fits = inputs.empty()
                        ? matrix.cols() == cols
                        : std::ssize(inputs) == matrix.cols() && std::ranges::max(inputs) < cols;
  if (!fits || matrix.rows() != part.rows) {
    return absl::InvalidArgumentError(absl::StrCat("a quantized matrix of ", matrix.rows(), " by ",
                                                   matrix.cols(), " does not fit a part of ",
                                                   part.rows, " by ", cols));
  }
  return absl::OkStatus();
}

Number NumberOf(ScaleType type) {
  switch (type) {
    case ScaleType::kF32:
      return Number::kF32;
    case ScaleType::kF16:
      return Number::kF16;
    case ScaleType::kBF16:
      return Number::kBF16;
    case ScaleType::kE4M3:
      return Number::kE4M3;
    case ScaleType::kE8M0:
      return Number::kE8M0;
    case ScaleType::kNested:
      break;
  }
  return Number::kI8;
}

PanelFormat FormatOf(const WeightPart& part, DType random_dtype) {
  if (part.quantized == nullptr) {
    const DType dtype = PlainType(part, random_dtype);
    const Number half = dtype == DType::kF16 ? Number::kF16 : Number::kBF16;
    return {.widened = true, .code = dtype == DType::kF32 ? Number::kF32 : half};
  }
  const Encoding& encoding = part.quantized->encoding();
  PanelFormat format{.widened = encoding.codebook == Codebook::kE4M3,
                     .code = Number::kE4M3,
                     .codebook = encoding.codebook,
                     .bits = encoding.bits,
                     .group_cols = std::gcd(encoding.group_size, kStretchCols),
                     .nested = encoding.scale_type == ScaleType::kNested,
                     .scale = NumberOf(encoding.scale_type),
                     .offset = encoding.offset};
  if (format.offset == Offset::kMin) {
    format.offset_number = format.scale;
    // A byte each would make such a weight a fifth larger than its file.
    if (format.nested && format.bits == 2) {
      format.scale = Number::kLowNibble;
      format.offset_number = Number::kHighNibble;
    }
  }
  return format;
}

InputForm InputFormOf(const WeightPart& part, const PanelFormat& format, int cols) {
  InputForm form{.cols = RoundUp(part.quantized ? part.quantized->cols() : cols, kBlockCols),
                 .floats = format.widened,
                 .half_blocks = !format.widened && format.group_cols < kBlockCols,
                 .level_bias = format.level_bias()};
  if (part.quantized != nullptr && !part.quantized->input_columns().empty()) {
    const std::span<const int32_t> sources = part.quantized->input_columns();
    form.sources.assign(sources.begin(), sources.end());
    form.sources.resize(form.cols, -1);
  }
  return form;
}

// Cuts the outputs wherever a part ends, and gives each run its place. Returns the total bytes.
size_t PlanLayout(const WeightSource& source, int rows, DType random_dtype,
                  QuantizedLayout& layout) {
  const int num_outputs = source.gated ? rows / 2 : rows;
  size_t size = 0;
  for (int output = 0; output < num_outputs; output += layout.sections.back().outputs) {
    Section& section = layout.sections.emplace_back(Section{.outputs = num_outputs - output});
    for (int row = output; row < rows; row += num_outputs) {
      const PartRow first = FindRow(source, row);
      section.outputs = std::min(section.outputs, first.part->rows - first.row);
    }
    for (int row = output; row < rows; row += num_outputs) {
      const WeightPart& part = *FindRow(source, row).part;
      const PanelFormat format = FormatOf(part, random_dtype);
      const InputForm form = InputFormOf(part, format, source.cols);
      const int input = std::ranges::find(layout.inputs, form) - layout.inputs.begin();
      if (input == std::ssize(layout.inputs)) layout.inputs.push_back(form);

      size_t panel_bytes = kRowScalesBytes;
      for (int col = 0; col < form.cols; col += kStretchCols) {
        panel_bytes += format.StretchBytes(std::min(kStretchCols, form.cols - col));
      }
      section.runs.push_back({format, input, row, size, panel_bytes});
      size += panel_bytes * section.num_panels();
    }
  }
  return size;
}

// `to` holds a number for each row of a panel, and started as zeros.
void StoreNumber(Number number, float value, int row, uint8_t* to) {
  switch (number) {
    case Number::kF32:
      return StoreElement(to, DType::kF32, row, value);
    case Number::kF16:
      return StoreElement(to, DType::kF16, row, value);
    case Number::kBF16:
      return StoreElement(to, DType::kBF16, row, value);
    case Number::kE4M3:
      to[row] = FloatToE4M3(value);
      return;
    case Number::kE8M0:
      to[row] = FloatToE8M0(value);
      return;
    case Number::kI8:
    case Number::kU8:
    case Number::kLowNibble:
      to[row] |= static_cast<int>(value);
      return;
    case Number::kHighNibble:
      to[row] |= static_cast<int>(value) << 4;
      return;
  }
}

// Writes one row's share of the header of the stretch that has `cols`.
void PackHeader(const PanelFormat& format, const Encoding& encoding, const UnpackedRows& unpacked,
                int row, Range cols, uint8_t* to) {
  if (format.nested) {
    const int block = row * unpacked.blocks + cols.first / kNestedBlockSize;
    StoreNumber(Number::kF16, unpacked.block_scales[block], row, to);
    if (format.offset == Offset::kMin) {
      StoreNumber(Number::kF16, unpacked.block_mins[block], row, to + PanelBytesOf(Number::kF16));
    }
    to += format.nested_bytes();
  }
  for (int col = cols.first; col < cols.end(); col += format.group_cols) {
    const int group = row * unpacked.groups + encoding.GroupOf(col);
    StoreNumber(format.scale, unpacked.scales[group], row, to);
    if (format.offset != Offset::kNone) {
      StoreNumber(format.offset_number, unpacked.offsets[group], row, to + format.offsets_start());
    }
    to += format.group_bytes();
  }
}

// Spreads up to a block of one row's codes over the planes.
template <int kBits>
void PackPlanes(const uint8_t* codes, int count, uint8_t* to) {
  constexpr int kLow = LowBits(kBits);
  constexpr int kHigh = kBits - kLow;
  uint32_t quads[kBlockQuads] = {};
  std::memcpy(quads, codes, count == kBlockCols ? kBlockCols : kBlockCols / 2);
  uint32_t words[kBits] = {};
#pragma GCC unroll 8
  for (int quad = 0; quad < kBlockQuads; ++quad) {
    words[PlaneOf(kLow, quad)] |= (quads[quad] & FieldMask(kLow)) << ShiftOf(kLow, quad);
    if constexpr (kHigh > 0) {
      words[kLow + PlaneOf(kHigh, quad)] |= (quads[quad] >> kLow & FieldMask(kHigh))
                                            << ShiftOf(kHigh, quad);
    }
  }
#pragma GCC unroll 8
  for (int plane = 0; plane < kBits; ++plane) {
    std::memcpy(to + plane * kPlaneBytes, &words[plane], kQuadCols);
  }
}

// Writes `count` codes of one row, from the start of a stretch.
void PackCodes(const PanelFormat& format, const uint8_t* codes, int count, int row, uint8_t* to) {
  if (format.widened) {
    for (int col = 0; col < count; ++col) to[col * kPanelRows + row] = codes[col];
    return;
  }
  constexpr decltype(&PackPlanes<2>) kByBits[] = {nullptr,       nullptr,       PackPlanes<2>,
                                                  PackPlanes<3>, PackPlanes<4>, PackPlanes<5>,
                                                  PackPlanes<6>, nullptr,       PackPlanes<8>};
  for (int col = 0; col < count; col += kBlockCols, to += format.block_bytes()) {
    kByBits[format.bits](codes + col, std::min(kBlockCols, count - col), to + row * kQuadCols);
  }
}

void PackQuantizedPanel(const QuantizedMatrix& matrix, Range rows, const PanelFormat& format,
                        UnpackedRows& unpacked, uint8_t* to) {
  matrix.Unpack(rows, {0, matrix.cols()}, unpacked);
  const float level_unit = format.codebook == Codebook::kE2M1 ? 0.5F : 1.0F;
  for (int row = 0; row < rows.count; ++row) {
    StoreNumber(Number::kF32, unpacked.row_scales[row] * level_unit, row, to);
  }
  to += kRowScalesBytes;
  for (int col = 0; col < matrix.cols(); col += kStretchCols) {
    const int count = std::min(kStretchCols, matrix.cols() - col);
    const int padded = RoundUp(count, kBlockCols);
    for (int row = 0; row < rows.count; ++row) {
      PackHeader(format, matrix.encoding(), unpacked, row, {col, count}, to);
      PackCodes(format, &unpacked.codes[int64_t{row} * matrix.cols() + col], count, row,
                to + format.HeaderBytes(padded));
    }
    to += format.StretchBytes(padded);
  }
}

// A plain part has scales of 1. `rows` are the weight's.
void PackPlainPanel(const WeightSource& source, Range rows, DType dtype, const PanelFormat& format,
                    uint8_t* to) {
  for (int row = 0; row < rows.count; ++row) StoreNumber(Number::kF32, 1, row, to);
  to += kRowScalesBytes;
  for (int col = 0; col < source.cols; col += kStretchCols) {
    const int count = std::min(kStretchCols, source.cols - col);
    char* codes = reinterpret_cast<char*>(to) + format.HeaderBytes(count);
    for (int row = 0; row < rows.count; ++row) {
      StoreNumber(format.scale, 1, row, to);
      PackRow(source, rows.first + row, col, count, dtype, codes + row * SizeOf(dtype));
    }
    to += format.StretchBytes(RoundUp(count, kBlockCols));
  }
}

}  // namespace

Weight SliceOutputs(const Weight& weight, bool gated, Range outputs, QuantizedLayout& layout) {
  const int rows_per_output = gated ? 2 : 1;
  Weight slice = weight;
  slice.rows = rows_per_output * outputs.count;
  if (weight.layout == nullptr) {
    const size_t row_bytes = weight.cols * SizeOf(weight.dtype);
    slice.data =
        static_cast<const char*>(weight.data) + row_bytes * rows_per_output * outputs.first;
    return slice;
  }
  const QuantizedLayout& whole = LayoutOf(weight);
  const Section* section = whole.sections.data();
  for (; outputs.first >= section->outputs; ++section) outputs.first -= section->outputs;
  layout.sections.assign(1, *section);
  layout.sections[0].outputs = outputs.count;
  const bool shares_input = section->runs.front().input == section->runs.back().input;
  layout.inputs.resize(shares_input ? 1 : 2);
  for (int side = 0; PanelRun& run : layout.sections[0].runs) {
    const int input = shares_input ? 0 : side;
    layout.inputs[input] = whole.inputs[std::exchange(run.input, input)];
    run.first_row = side++ * outputs.count;
    run.start += outputs.first / kPanelRows * run.panel_bytes;
  }
  slice.layout = &layout;
  return slice;
}

absl::StatusOr<LoadedWeight> PackQuantizedWeight(const WeightSource& source, DType random_dtype,
                                                 ThreadPool& pool) {
  ABSL_ASSIGN_OR_RETURN(const int rows, CountRows(source));
  for (const WeightPart& part : source.parts) {
    if (part.quantized == nullptr) continue;
    ABSL_RETURN_IF_ERROR(CheckPart(part, source.cols));
  }
  const auto layout = std::make_shared<QuantizedLayout>();
  const size_t size_bytes = PlanLayout(source, rows, random_dtype, *layout);
  ABSL_ASSIGN_OR_RETURN(Buffer memory, MapMemory(size_bytes));

  std::vector<UnpackedRows> unpacked(pool.num_threads());
  std::vector<std::pair<const Section*, int>> panels;
  for (const Section& section : layout->sections) {
    for (int panel = 0; panel < section.num_panels(); ++panel) panels.emplace_back(&section, panel);
  }
  pool.ParallelFor(static_cast<int>(panels.size()), [&](int task, int thread) {
    const auto [section, panel] = panels[task];
    const int row = panel * kPanelRows;
    const int count = std::min(kPanelRows, section->outputs - row);
    for (const PanelRun& run : section->runs) {
      const PartRow first = FindRow(source, run.first_row);
      uint8_t* to = static_cast<uint8_t*>(memory.get()) + run.start + panel * run.panel_bytes;
      if (first.part->quantized != nullptr) {
        PackQuantizedPanel(*first.part->quantized, {first.row + row, count}, run.format,
                           unpacked[thread], to);
      } else {
        PackPlainPanel(source, {run.first_row + row, count}, PlainType(*first.part, random_dtype),
                       run.format, to);
      }
    }
  });
  const Weight weight{
      .data = memory.get(), .rows = rows, .cols = source.cols, .layout = layout.get()};
  // The deleter keeps the layout alive.
  const auto release = [layout, unmap = memory.get_deleter()](void* data) { unmap(data); };
  return LoadedWeight{
      .weight = weight, .storage = Buffer(memory.release(), release), .size_bytes = size_bytes};
}

}  // namespace baton::cpu
