// How a quantized weight lies in GPU memory. Pure; for host and device code.
//
// A tile is 16 rows by 128 columns: the `a` operands of eight tensor-core steps (see Mma). Every
// lane finds its own 32 pairs of codes there, placed so that a shift and a mask leave each code of
// a pair in its half of a register. A weight is [band of 64 rows][128 columns][4 tiles], so what a
// warpgroup needs next is always one contiguous copy.
//
// A tile holds its codes' low bits, then their high bits, then its scales. Bits are kept in planes
// whose widths are powers of two, so that no code straddles a word.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/tensor.h"

namespace baton::cuda {

inline constexpr int kTileRows = 16;
inline constexpr int kTileCols = 128;
inline constexpr int kStepCols = 16;
inline constexpr int kTileSteps = kTileCols / kStepCols;
inline constexpr int kBandTiles = 4;
inline constexpr int kBandRows = kBandTiles * kTileRows;

// kPlain holds values of the activation type, for whatever the others cannot.
enum class TileFormat : uint8_t {
  kInt2,
  kInt3,
  kInt4,
  kInt4ZeroPoint,
  kInt5,
  kInt6,
  kInt8,
  kInt8ZeroPoint,
  kIq4,
  kE2M1,
  kE4M3,
  kPlain,
};

// Scales have the activation type. A word of them serves two rows: row % 8 in its low half, and the
// one 8 below in its high half.
enum class TileScales : uint8_t {
  kNone,
  kScale,   // [group][row % 8]. Integer codes have their middle one as zero.
  kAffine,  // [group][row % 8][scale, offset]
  // The same, but the offset is a code that is subtracted first. That takes one more instruction,
  // and spares bfloat16 the rounding of zero point times scale.
  kZeroPoint,
  // Groups of 16 have small integers, [half of the tile][row % 8][2 words]; then come the factors
  // that those multiply, [row % 8][scale, min].
  kNestedScale,  // The two words are a plane of four 8-bit scales, plus 128.
  // They are a plane of four 4-bit scales, and one of mins. Last comes [row % 8]: a nibble for each
  // factor, which says what its rounding took; see kRestShift.
  kNestedAffine,
};

struct FormatTraits {
  int low_bits = 0;
  int high_bits = 0;
  TileScales scales = TileScales::kNone;
  int min_group_size = 0;

  constexpr int bits() const { return low_bits + high_bits; }
  constexpr int code_bytes() const { return bits() * kTileRows * kTileCols / 8; }
};

constexpr FormatTraits TraitsOf(TileFormat format) {
  switch (format) {
    case TileFormat::kInt2:
      return {2, 0, TileScales::kNestedAffine, 16};
    case TileFormat::kInt3:
      return {2, 1, TileScales::kNestedScale, 16};
    case TileFormat::kInt4:
      return {4, 0, TileScales::kAffine, 32};
    case TileFormat::kInt4ZeroPoint:
      return {4, 0, TileScales::kZeroPoint, 32};
    case TileFormat::kInt5:
      return {4, 1, TileScales::kAffine, 32};
    case TileFormat::kInt6:
      return {4, 2, TileScales::kScale, 16};
    case TileFormat::kInt8:
      return {8, 0, TileScales::kAffine, 32};
    case TileFormat::kInt8ZeroPoint:
      return {8, 0, TileScales::kZeroPoint, 32};
    case TileFormat::kIq4:
      return {4, 0, TileScales::kScale, 32};
    case TileFormat::kE2M1:
      return {4, 0, TileScales::kScale, 16};
    case TileFormat::kE4M3:
      return {8, 0, TileScales::kScale, 32};
    case TileFormat::kPlain:
      break;
  }
  return {16, 0, TileScales::kNone, kTileCols};
}

inline constexpr int kMaxScaleBytes = 256;  // Of a tile.
// The bytes of a tile's nested integers.
inline constexpr int kNestedBytes = 2 * 8 * 2 * 4;
// A nibble n after a factor multiplies it by 1 + (n - 8) / 2^kRestShift.
inline constexpr int kRestShift = 11;

// A lane's pair 4 * step + i is register i of that step. In a plane of `bits`, a word has its first
// pair at bits 0 and 16, the next at `bits` and 16 + `bits`, and so on; so a lane has `bits` words
// for each half of the tile. This gives the place of a word, such that loads are 16 bytes wide.
constexpr int WordIndex(int bits, int lane, int word) {
  const int run = std::min(bits, 4);
  return (word / run * 32 + lane) * run + word % run;
}

// No code is ever converted. Its bits are moved into a 16-bit float as they are: a small float's to
// the same fields, and an integer's to the end, where it counts in subnormal steps. It is then too
// small by two to this power, which its scale makes up for.
constexpr int ExponentGap(TileFormat format, bool is_bf16) {
  const int bias = is_bf16 ? 127 : 15;
  if (format == TileFormat::kE2M1) return bias - 1;
  if (format == TileFormat::kE4M3) return bias - 7;
  return bias - 1 + (is_bf16 ? 7 : 10);
}

// Those steps go on for eight bits. Where two codes fit in them, the lower row's stays this far
// up, which saves a shift; and its scale is that much smaller.
constexpr int LowerRowShift(TileFormat format) {
  if (format == TileFormat::kInt2 || format == TileFormat::kInt3) return 2;
  return format == TileFormat::kInt4 || format == TileFormat::kInt4ZeroPoint ? 4 : 0;
}

// E2M1 codes are not nibbles. These are the places, in half a word, of the i-th code's sign and of
// its magnitude. For two of the four, one shift to the left then takes both to their fields.
struct E2M1Place {
  int sign;
  int magnitude;
};
constexpr E2M1Place PlaceOfE2M1(int i, bool is_bf16) {
  if (i < 2) return {15 - 3 * i, (is_bf16 ? 6 : 9) - 3 * i};
  return i == 2 ? E2M1Place{14, is_bf16 ? 9 : 3} : E2M1Place{13, 0};
}

struct TileShape {
  TileFormat format = TileFormat::kPlain;
  uint8_t group_shift = 0;  // A group has 2^group_shift steps.

  constexpr int num_groups() const { return kTileSteps >> group_shift; }

  constexpr int bytes() const {
    const FormatTraits traits = TraitsOf(format);
    switch (traits.scales) {
      case TileScales::kScale:
        return traits.code_bytes() + num_groups() * 8 * 4;
      case TileScales::kAffine:
      case TileScales::kZeroPoint:
        return traits.code_bytes() + num_groups() * 8 * 8;
      case TileScales::kNestedScale:
        return traits.code_bytes() + kNestedBytes + 8 * 8;
      case TileScales::kNestedAffine:
        return traits.code_bytes() + kNestedBytes + 8 * 8 + 8 * 4;
      case TileScales::kNone:
        break;
    }
    return traits.code_bytes();
  }

  friend bool operator==(const TileShape&, const TileShape&) = default;
};

// Consecutive rows of a weight that have one shape of tile and one order of columns. Tiles are
// padded with zero weights. Pointers are device memory.
struct Segment {
  const char* tiles = nullptr;
  // [num_bands() * kBandRows]. They let the tiles' scales stay in the range of their type.
  const float* row_scales = nullptr;
  const int32_t* input_columns = nullptr;  // Optional; as QuantizedMatrix describes.
  TileShape shape;
  // Each tile has 8 gate rows, and then the 8 rows that they gate. The segment is the whole weight.
  bool interleaved = false;
  int first_row = 0;
  int rows = 0;
  int cols = 0;

  constexpr int num_row_tiles() const { return CeilDiv(rows, kTileRows); }
  constexpr int num_bands() const { return CeilDiv(rows, kBandRows); }
  constexpr int num_col_tiles() const { return CeilDiv(cols, kTileCols); }
  constexpr int64_t band_bytes() const {
    return int64_t{num_col_tiles()} * kBandTiles * shape.bytes();
  }

  // Where the tile that holds a row and a column starts.
  constexpr int64_t TileOffset(int row, int col) const {
    const int index = col / kTileCols * kBandTiles + row % kBandRows / kTileRows;
    return row / kBandRows * band_bytes() + index * shape.bytes();
  }

  // Which row of the whole weight one of the segment's is.
  constexpr int WeightRow(int row) const {
    if (!interleaved) return first_row + row;
    return row / kTileRows * 8 + row % 8 + row / 8 % 2 * (rows / 2);
  }
};

}  // namespace baton::cuda
