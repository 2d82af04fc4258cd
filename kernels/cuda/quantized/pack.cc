#include "kernels/cuda/quantized/pack.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/float16.h"
#include "kernels/formats/decode.h"
#include "kernels/sampling_noise.h"

namespace baton::cuda {
namespace {

TileFormat FormatFor(const Encoding& encoding) {
  if (encoding.codebook == Codebook::kE2M1) return TileFormat::kE2M1;
  if (encoding.codebook == Codebook::kIq4) return TileFormat::kIq4;
  if (encoding.codebook == Codebook::kE4M3) return TileFormat::kE4M3;
  const bool is_finely_nested =
      encoding.scale_type == ScaleType::kNested && encoding.group_size == kStepCols;
  const bool is_symmetric = encoding.offset == Offset::kNone;
  if (encoding.bits == 2 && is_finely_nested && encoding.offset == Offset::kMin) {
    return TileFormat::kInt2;
  }
  if (encoding.bits == 3 && is_finely_nested && is_symmetric) return TileFormat::kInt3;
  if (encoding.bits == 4) return TileFormat::kInt4;
  if (encoding.bits == 5) return TileFormat::kInt5;
  if (encoding.bits == 6 && is_symmetric) return TileFormat::kInt6;
  return encoding.bits == 8 ? TileFormat::kInt8 : TileFormat::kPlain;
}

TileShape ShapeFor(const WeightPart& part) {
  if (part.quantized == nullptr) return {};
  const Encoding& encoding = part.quantized->encoding();
  const TileFormat format = FormatFor(encoding);
  const auto group_size = static_cast<unsigned>(std::gcd(encoding.group_size, kTileCols));
  if (format == TileFormat::kPlain || std::cmp_less(group_size, TraitsOf(format).min_group_size)) {
    return {};
  }
  return {.format = format,
          .group_shift = static_cast<uint8_t>(std::countr_zero(group_size / kStepCols)),
          .has_min = encoding.offset == Offset::kMin};
}

// Writes one row of a segment into its tiles, which start out as zeros.
class RowPacker {
 public:
  RowPacker(const Segment& segment, int row, DType dtype, char* band)
      : segment_(segment),
        traits_(TraitsOf(segment.shape.format)),
        dtype_(dtype),
        first_tile_(band + segment.TileOffset(row % kBandRows, 0)),
        tile_stride_(kBandTiles * segment.shape.bytes()),
        upper_row_(row % 8),
        is_lower_(row / 8 % 2) {}

  void PackValues(const float* values) {
    std::vector<uint16_t> codes(segment_.cols);
    std::transform(values, values + segment_.cols, codes.begin(),
                   [this](float value) { return Round(value); });
    PackPlane<16>(codes.data(), 0);
  }

  // Returns the row's scale.
  float PackQuantized(const Encoding& encoding, const UnpackedRows& unpacked, size_t row) {
    PackCodes(&unpacked.codes[row * unpacked.cols]);
    const auto terms = [row](const std::vector<float>& all, int count) {
      return all.empty() ? std::span<const float>() : std::span(all).subspan(row * count, count);
    };
    const RowTerms row_terms = {
        terms(unpacked.scales, unpacked.groups), terms(unpacked.offsets, unpacked.groups),
        terms(unpacked.block_scales, unpacked.blocks), terms(unpacked.block_mins, unpacked.blocks)};
    const bool stays_nested =
        traits_.scales == TileScales::kNestedScale || traits_.scales == TileScales::kNestedAffine;
    const float unit = stays_nested ? PackNested(row_terms) : PackScales(encoding, row_terms);
    return unpacked.row_scales[row] * unit;
  }

 private:
  struct RowTerms {
    std::span<const float> scales;
    std::span<const float> offsets;
    std::span<const float> block_scales;
    std::span<const float> block_mins;
  };

  // The power of two that scales are stored as fractions of, which keeps them in float16's range.
  static float UnitFor(float largest) {
    return largest < 0x1p-100F ? 1 : std::ldexp(1.0F, std::ilogb(largest) + 1);
  }

  uint16_t Round(float value) const {
    return dtype_ == DType::kBF16 ? FloatToBf16(value) : FloatToF16(value);
  }

  uint32_t* Words(int col, int byte_offset) const {
    return reinterpret_cast<uint32_t*>(first_tile_ + col / kTileCols * tile_stride_ + byte_offset);
  }

  // Sets this row's half of a word.
  void Put(uint32_t& word, uint32_t half) const { word |= half << 16 * is_lower_; }

  void PackCodes(const uint8_t* codes) {
    if (traits_.low_bits == 2) PackPlane<2>(codes, 0);
    if (traits_.low_bits == 4) PackPlane<4>(codes, 0);
    if (traits_.low_bits == 8) PackPlane<8>(codes, 0);
    if (traits_.high_bits == 1) PackPlane<1>(codes, traits_.low_bits);
    if (traits_.high_bits == 2) PackPlane<2>(codes, traits_.low_bits);
  }

  // The row belongs to four lanes, which take turns at each run of 8 columns. Its pairs are every
  // other one of theirs.
  template <int kBits, typename Code>
  void PackPlane(const Code* codes, int first_bit) {
    using FourLanes = uint32_t __attribute__((vector_size(16)));
    constexpr uint32_t kMask = ((1U << kBits) - 1) * 0x10001;
    constexpr int kRunsPerWord = std::max(8 / kBits, 1);
    for (int col = 0; col < segment_.cols; col += kTileCols) {
      uint16_t tile_codes[kTileCols] = {};
      std::copy_n(codes + col, std::min(kTileCols, segment_.cols - col), tile_codes);
      uint32_t* plane =
          Words(col, first_bit * kTileRows * kTileCols / 8) + WordIndex(kBits, 4 * upper_row_, 0);
#pragma GCC unroll 16
      for (int first_run = 0; first_run < kTileCols / 8; first_run += kRunsPerWord) {
        FourLanes words = {};
        for (int run = 0; run < kRunsPerWord; ++run) {
          FourLanes pairs;
          std::memcpy(&pairs, tile_codes + 8 * (first_run + run), sizeof(pairs));
          words |= (pairs >> first_bit & kMask) << 2 * run * kBits;
        }
        // The lower row's pairs come one place later: in the next word, if they fill one.
        const int word = first_run * kBits / 8 + (kBits == 16 ? is_lower_ : 0);
        words <<= is_lower_ * kBits % 16;
        for (int lane = 0; lane < 4; ++lane) plane[WordIndex(kBits, lane, word)] |= words[lane];
      }
    }
  }

  // Returns the unit of the scales.
  float PackScales(const Encoding& encoding, const RowTerms& terms) {
    const int group_size = kStepCols << segment_.shape.group_shift;
    const auto term = [&](std::span<const float> groups, std::span<const float> blocks, int col) {
      return groups[encoding.GroupOf(col)] * (blocks.empty() ? 1 : blocks[col / kNestedBlockSize]);
    };
    const auto scale_at = [&](int col) { return term(terms.scales, terms.block_scales, col); };
    const auto min_at = [&](int col) {
      return segment_.shape.has_min ? term(terms.offsets, terms.block_mins, col) : 0;
    };
    float largest = 0;
    for (int col = 0; col < segment_.cols; col += group_size) {
      largest = std::max({largest, std::abs(scale_at(col)), std::abs(min_at(col)) / 256});
    }
    const float unit = UnitFor(largest);

    const bool is_bf16 = dtype_ == DType::kBF16;
    int exponent = 0;
    if (encoding.codebook == Codebook::kE2M1) exponent = ExponentGap(2, is_bf16);
    if (encoding.codebook == Codebook::kE4M3) exponent = ExponentGap(4, is_bf16);
    const float boost = std::ldexp(1.0F, exponent);
    const int middle = 1 << (encoding.bits - 1);
    const int words_per_row = traits_.scales == TileScales::kAffine ? 2 : 1;
    for (int col = 0; col < segment_.cols; col += group_size) {
      const int group = col % kTileCols / group_size;
      uint32_t* words = Words(col, traits_.code_bytes()) + (8 * group + upper_row_) * words_per_row;
      const float scale = scale_at(col) / unit;
      Put(words[0], Round(scale * boost));
      if (words_per_row == 1) continue;
      const float zero =
          encoding.offset == Offset::kZeroPoint ? terms.offsets[encoding.GroupOf(col)] : middle;
      Put(words[1], Round(segment_.shape.has_min ? scale * middle - min_at(col) / unit
                                                 : zero + CodeBias(encoding.bits, is_bf16)));
    }
    return unit;
  }

  float PackNested(const RowTerms& terms) {
    float largest = 0;
    for (const float factor : terms.block_scales) largest = std::max(largest, std::abs(factor));
    for (const float factor : terms.block_mins) largest = std::max(largest, std::abs(factor));
    const float unit = UnitFor(largest);
    for (int col = 0; col < segment_.cols; col += kStepCols) {
      const int step = col % kTileCols / kStepCols;
      uint32_t* words = Words(col, traits_.code_bytes()) + 2 * (step / 4 * 8 + upper_row_);
      const auto scale = static_cast<int>(terms.scales[col / kStepCols]);
      if (segment_.shape.has_min) {
        Put(words[0], scale << step % 4 * 4);
        Put(words[1], static_cast<int>(terms.offsets[col / kStepCols]) << step % 4 * 4);
      } else {
        Put(words[step / 2 % 2], (scale + 128) << step % 2 * 8);
      }
      if (step != 0) continue;
      uint32_t* factors = Words(col, traits_.code_bytes() + kNestedBytes) + 2 * upper_row_;
      const int block = col / kNestedBlockSize;
      Put(factors[0], Round(terms.block_scales[block] / unit));
      if (segment_.shape.has_min) Put(factors[1], Round(-terms.block_mins[block] / unit));
    }
    return unit;
  }

  const Segment& segment_;
  const FormatTraits traits_;
  const DType dtype_;
  char* const first_tile_;
  const int tile_stride_;
  const int upper_row_;
  const int is_lower_;
};

float PlainValue(const WeightPart& part, int cols, int64_t row, int col) {
  if (part.data != nullptr) {
    return LoadElement(part.data, part.dtype, row * part.row_stride + col * part.col_stride);
  }
  const uint64_t bits = SplitMix(SplitMix(part.random_seed, 0), row * cols + col);
  return static_cast<int16_t>(bits) * 0x1p-15F * std::sqrt(3.0F) * kRandomWeightStddev;
}

// Packs `rows` of a part. `place` gives the segment's row for each of them, counted from 0.
template <typename Place>
void PackRows(const Segment& segment, const WeightPart& part, Range rows, Place place, DType dtype,
              char* tiles, float* row_scales) {
  thread_local UnpackedRows unpacked;
  if (part.quantized != nullptr) part.quantized->Unpack(rows, {0, segment.cols}, unpacked);
  const bool is_plain = segment.shape.format == TileFormat::kPlain;
  std::vector<float> values(is_plain ? static_cast<size_t>(rows.count) * segment.cols : 0);
  if (is_plain && part.quantized != nullptr) Decode(part.quantized->encoding(), unpacked, values);
  for (int i = 0; i < rows.count; ++i) {
    RowPacker packer(segment, place(i), dtype, tiles);
    float& row_scale = row_scales[place(i) % kBandRows];
    if (!is_plain) {
      row_scale = packer.PackQuantized(part.quantized->encoding(), unpacked, i);
      continue;
    }
    float* row = &values[static_cast<size_t>(i) * segment.cols];
    for (int col = 0; part.quantized == nullptr && col < segment.cols; ++col) {
      row[col] = PlainValue(part, segment.cols, rows.first + i, col);
    }
    packer.PackValues(row);
    row_scale = 1;
  }
}

}  // namespace

std::vector<SegmentSource> PlanSegments(const WeightSource& source) {
  std::vector<SegmentSource> sources;
  int first_row = 0;
  for (const WeightPart& part : source.parts) {
    SegmentSource next = {
        .segment = {.shape = ShapeFor(part), .first_row = first_row, .cols = source.cols}};
    if (part.quantized != nullptr) {
      next.segment.cols = part.quantized->cols();
      next.input_columns = part.quantized->input_columns();
    }
    if (sources.empty() || sources.back().segment.shape != next.segment.shape ||
        !std::ranges::equal(sources.back().input_columns, next.input_columns)) {
      next.parts = {&part, 0};
      sources.push_back(next);
    }
    SegmentSource& last = sources.back();
    last.parts = {last.parts.data(), last.parts.size() + 1};
    last.segment.rows += part.rows;
    first_row += part.rows;
  }
  sources[0].segment.interleaved =
      source.gated && sources.size() == 1 && first_row % kTileRows == 0;
  return sources;
}

void PackBand(const SegmentSource& source, int band, DType dtype, char* tiles, float* row_scales) {
  const Segment& segment = source.segment;
  std::memset(tiles, 0, segment.band_bytes());
  std::fill_n(row_scales, kBandRows, 0);
  // Interleaved, a band takes a run of rows from each half of the weight.
  const int num_runs = segment.interleaved ? 2 : 1;
  const int band_start = band * kBandRows;
  const int run_rows = std::min(kBandRows, segment.rows - band_start) / num_runs;
  for (int run = 0; run < num_runs; ++run) {
    const int run_start = segment.WeightRow(band_start + 8 * run) - segment.first_row;
    int part_start = 0;
    for (const WeightPart& part : source.parts) {
      const int first = std::max(run_start, part_start);
      const int end = std::min(run_start + run_rows, part_start + part.rows);
      const auto place = [&](int i) {
        const int index = first + i - run_start;
        return band_start + (index / 8 * num_runs + run) * 8 + index % 8;
      };
      if (first < end) {
        PackRows(segment, part, {first - part_start, end - first}, place, dtype, tiles, row_scales);
      }
      part_start += part.rows;
    }
  }
}

}  // namespace baton::cuda
