// The layout of a quantized weight on the CPU, which is the same for every instruction set.
//
// Rows are cut into panels of 32, as plain weights are, so that every vector lane sums one output
// and a product reads memory front to back:
//
//   panel    32 float row scales, then a stretch for every 256 columns
//   stretch  a header, then a block for every 32 columns
//   header   32 block scales and 32 block mins, if nested; then for each group 32 scales and 32
//            offsets
//   block    codes of up to 8 bits for an integer dot product, in planes; or [32 columns][32 rows]
//            numbers that are widened to float
//   plane    [32 rows][4 bytes]
//
// A quad is four neighbouring columns, which an integer dot product takes in one lane. A plane's
// bytes hold a field of one or more quads each, so that a shift and a mask decode a vector.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cpu/panels.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/formats/encoding.h"

namespace baton::cpu {

inline constexpr int kStretchCols = kNestedBlockSize;
inline constexpr int kBlockCols = 32;
inline constexpr int kQuadCols = 4;
inline constexpr int kBlockQuads = kBlockCols / kQuadCols;
inline constexpr int kPlaneBytes = kPanelRows * kQuadCols;
inline constexpr int kRowScalesBytes = kPanelRows * sizeof(float);

// A code's low bits and its other bits are separate fields, each of a width that divides 8. The
// planes of the low fields come first.
constexpr int LowBits(int bits) {
  if (bits == 8) return 8;
  return bits >= 4 ? 4 : 2;
}
constexpr int PlaneOf(int width, int quad) { return width * quad / 8; }
constexpr int ShiftOf(int width, int quad) { return width * quad % 8; }
// The low `width` bits of each byte.
constexpr uint32_t FieldMask(int width) { return ((1U << width) - 1) * 0x01010101U; }

// How a scale, an offset or a widened code is stored. The two nibbles share their bytes.
enum class Number : uint8_t { kF32, kF16, kBF16, kE4M3, kE8M0, kI8, kU8, kLowNibble, kHighNibble };

// The bytes that a number for each of a panel's rows adds.
constexpr int PanelBytesOf(Number number) {
  if (number == Number::kHighNibble) return 0;
  if (number == Number::kF32) return 4 * kPanelRows;
  return number == Number::kF16 || number == Number::kBF16 ? 2 * kPanelRows : kPanelRows;
}

struct PanelFormat {
  // Whether the codes are floats of type `code`. If not, `codebook` and `bits` describe them.
  bool widened = false;
  Number code = Number::kU8;
  Codebook codebook = Codebook::kInteger;
  int bits = 0;
  // A power of two from 16 to kStretchCols. Other groups are cut, and repeat their scales.
  int group_cols = kStretchCols;
  bool nested = false;
  Number scale = Number::kF32;
  Offset offset = Offset::kNone;
  Number offset_number = Number::kU8;

  // Dot products take unsigned bytes, so a level is stored this much too high. E2M1's levels are
  // doubled first, and its row scales halved.
  constexpr int level_bias() const {
    if (widened || offset != Offset::kNone) return 0;
    if (codebook == Codebook::kInteger) return 1 << (bits - 1);
    return codebook == Codebook::kE2M1 ? 12 : 128;
  }

  constexpr int nested_bytes() const {
    return nested ? PanelBytesOf(Number::kF16) * (offset == Offset::kMin ? 2 : 1) : 0;
  }
  constexpr int group_bytes() const {
    return PanelBytesOf(scale) + (offset == Offset::kNone ? 0 : PanelBytesOf(offset_number));
  }
  // Where a group's offsets start, from its scales.
  constexpr int offsets_start() const {
    return offset_number == Number::kHighNibble ? 0 : PanelBytesOf(scale);
  }
  constexpr int block_bytes() const {
    return widened ? kBlockCols * PanelBytesOf(code) : bits * kPlaneBytes;
  }
  constexpr int HeaderBytes(int cols) const {
    return nested_bytes() + CeilDiv(cols, group_cols) * group_bytes();
  }
  constexpr int StretchBytes(int cols) const {
    return HeaderBytes(cols) + cols / kBlockCols * block_bytes();
  }

  friend bool operator==(const PanelFormat&, const PanelFormat&) = default;
};

// The form in which some rows want Linear's input. Rows that agree share one copy of it.
struct InputForm {
  int cols = 0;                  // Stored columns, padded to whole blocks.
  std::vector<int32_t> sources;  // Empty, or the input of each of those; -1 for zero.
  bool floats = false;           // If not, it is rounded to 8 bits for the formats below.
  bool half_blocks = false;      // Groups have 16 columns.
  int level_bias = 0;            // 0 if groups have offsets.

  friend bool operator==(const InputForm&, const InputForm&) = default;
};

// Consecutive rows of one part.
struct PanelRun {
  PanelFormat format;
  int input = 0;      // Index into QuantizedLayout::inputs.
  int first_row = 0;  // Of the weight.
  size_t start = 0;   // Bytes from Weight::data.
  size_t panel_bytes = 0;
};

// Consecutive outputs that come from one run or, if the weight is gated, from two: the gates, then
// the rows that they gate. The first run's first_row is also the first output.
struct Section {
  int outputs = 0;
  std::vector<PanelRun> runs;

  int num_panels() const { return CeilDiv(outputs, kPanelRows); }
};

// What Weight::layout points to.
struct QuantizedLayout {
  std::vector<InputForm> inputs;
  std::vector<Section> sections;
};

inline const QuantizedLayout& LayoutOf(const Weight& weight) {
  return *static_cast<const QuantizedLayout*>(weight.layout);
}

// The start of a panel, which its stretches follow.
inline const float* RowScales(const Weight& weight, const PanelRun& run, int panel) {
  const char* start = static_cast<const char*>(weight.data) + run.start + panel * run.panel_bytes;
  return reinterpret_cast<const float*>(start);
}

// A view of some outputs of a plain or quantized weight: whole panels, all from one part. `layout`
// describes the view for as long as it is used.
Weight SliceOutputs(const Weight& weight, bool gated, Range outputs, QuantizedLayout& layout);

// Lays out a weight of which at least one part is quantized. No value is rounded. Random parts
// count as `random_dtype`.
absl::StatusOr<LoadedWeight> PackQuantizedWeight(const WeightSource& source, DType random_dtype,
                                                 ThreadPool& pool);

}  // namespace baton::cpu
