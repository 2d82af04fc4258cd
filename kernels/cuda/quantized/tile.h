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
  kInt5,
  kInt6,
  kInt8,
  kIq4,
  kE2M1,
  kE4M3,
  kPlain,
};

// Scales have the activation type. A word of them serves two rows: row % 8 in its low half, and the
// one 8 below in its high half.
enum class TileScales : uint8_t {
  kNone,
  kScale,   // [group][row % 8]
  kAffine,  // [group][row % 8][scale, offset]; see TileShape::has_min.
  // Groups of 16 have small integers, [half of the tile][row % 8][2 words]; then come the factors
  // that those multiply, [row % 8][scale, min].
  kNestedScale,   // The two words are a plane of four 8-bit scales, plus 128.
  kNestedAffine,  // They are a plane of four 4-bit scales, and one of mins.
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
    case TileFormat::kInt5:
      return {4, 1, TileScales::kAffine, 32};
    case TileFormat::kInt6:
      return {4, 2, TileScales::kScale, 16};
    case TileFormat::kInt8:
      return {8, 0, TileScales::kAffine, 32};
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

// The bytes of a tile's nested integers.
inline constexpr int kNestedBytes = 2 * 8 * 2 * 4;

// A lane's pair 4 * step + i is register i of that step. In a plane of `bits`, a word has its first
// pair at bits 0 and 16, the next at `bits` and 16 + `bits`, and so on; so a lane has `bits` words
// for each half of the tile. This gives the place of a word, such that loads are 16 bytes wide.
constexpr int WordIndex(int bits, int lane, int word) {
  const int run = std::min(bits, 4);
  return (word / run * 32 + lane) * run + word % run;
}

// An integer code that is written into the mantissa of a constant comes out as code + CodeBias.
// bfloat16 has no room for eight bits, and takes a subtraction that centres them.
constexpr int CodeBias(int bits, bool is_bf16) {
  if (!is_bf16) return 1024;
  return bits == 8 ? -128 : 128;
}

// A small float whose bits are moved to the same fields of a 16-bit one comes out too small by two
// to this power. Its scale makes up for that.
constexpr int ExponentGap(int exponent_bits, bool is_bf16) {
  return (is_bf16 ? 128 : 16) - (1 << (exponent_bits - 1));
}

struct TileShape {
  TileFormat format = TileFormat::kPlain;
  uint8_t group_shift = 0;  // A group has 2^group_shift steps.
  // Without it, an affine offset is the zero point plus CodeBias, and is subtracted from the code.
  // With it, the middle code is subtracted, and the offset is added after scaling.
  bool has_min = false;

  constexpr int num_groups() const { return kTileSteps >> group_shift; }

  constexpr int bytes() const {
    const FormatTraits traits = TraitsOf(format);
    switch (traits.scales) {
      case TileScales::kScale:
        return traits.code_bytes() + num_groups() * 8 * 4;
      case TileScales::kAffine:
        return traits.code_bytes() + num_groups() * 8 * 8;
      case TileScales::kNestedScale:
      case TileScales::kNestedAffine:
        return traits.code_bytes() + kNestedBytes + 8 * 8;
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
  // [num_bands() * kBandRows]. They bring scales, which are stored as at most 1, back to size.
  const float* row_scales = nullptr;
  const int32_t* input_columns = nullptr;  // Optional; as QuantizedMatrix describes.
  TileShape shape;
  // Each tile has 8 gate rows, and then the 8 rows that they gate. The segment is the whole weight.
  bool interleaved = false;
  int first_row = 0;
  int rows = 0;
  int cols = 0;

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
