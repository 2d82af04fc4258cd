#include "kernels/cuda/quantized/pack.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "kernels/float16.h"
#include "kernels/formats/decode.h"
#include "kernels/sampling_noise.h"

namespace baton::cuda {
namespace {

TileFormat FormatFor(const Encoding& encoding, DType dtype) {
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
  if (encoding.offset == Offset::kZeroPoint && dtype == DType::kBF16) {
    if (encoding.bits == 4) return TileFormat::kInt4ZeroPoint;
    if (encoding.bits == 8) return TileFormat::kInt8ZeroPoint;
  }
  if (encoding.bits == 4) return TileFormat::kInt4;
  if (encoding.bits == 5) return TileFormat::kInt5;
  if (encoding.bits == 6 && is_symmetric) return TileFormat::kInt6;
  return encoding.bits == 8 ? TileFormat::kInt8 : TileFormat::kPlain;
}

TileShape ShapeFor(const WeightPart& part, DType dtype) {
  if (part.quantized == nullptr) return {};
  const Encoding& encoding = part.quantized->encoding();
  const TileFormat format = FormatFor(encoding, dtype);
  const auto group_size = static_cast<unsigned>(std::gcd(encoding.group_size, kTileCols));
  if (format == TileFormat::kPlain || std::cmp_less(group_size, TraitsOf(format).min_group_size)) {
    return {};
  }
  return {.format = format,
          .group_shift = static_cast<uint8_t>(std::countr_zero(group_size / kStepCols))};
}

int RestNibble(float exact, float rounded) {
  const float steps = rounded == 0 ? 0 : std::ldexp(exact / rounded - 1, kRestShift);
  return static_cast<int>(std::clamp(std::round(steps), -8.0F, 7.0F)) + 8;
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
        is_lower_(row / 8 % 2),
        gap_(ExponentGap(segment.shape.format, dtype == DType::kBF16)),
        boost_(std::ldexp(1.0, gap_ - is_lower_ * LowerRowShift(segment.shape.format))) {}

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

  // The power of two that a row's decoded weights are multiples of: the least that lets its largest
  // scale be stored.
  float UnitFor(float largest) const {
    const int excess = std::max(0, gap_ - (dtype_ == DType::kBF16 ? 127 : 15));
    return std::ldexp(1.0F, excess + (largest < 0x1p-100F ? 0 : std::ilogb(largest) + 1));
  }

  // `scale` is in units.
  uint16_t RoundScale(float scale) const { return Round(static_cast<float>(scale * boost_)); }

  float WidenScale(uint16_t bits) const { return static_cast<float>(Widen(bits) * unboost_); }

  // A group's offset and its top code's product are larger than its weights, so rounding them apart
  // would triple the weights' error. Of three neighbouring scales, each with the offset that suits
  // it, this takes the pair that is nearest over all codes.
  std::pair<uint16_t, uint16_t> RoundTogether(float scale, float offset, int num_codes) const {
    const float middle = static_cast<float>(num_codes - 1) / 2;
    const float variance = static_cast<float>(num_codes * num_codes - 1) / 12;
    const uint16_t nearest = RoundScale(scale);
    std::pair<uint16_t, uint16_t> best;
    float least = INFINITY;
    // A neighbour that is not finite has no finite error.
    for (const int step : {0, -1, 1}) {
      const auto bits = static_cast<uint16_t>(nearest + step);
      const float lost = scale - WidenScale(bits);
      const float wanted = offset + middle * lost;
      const uint16_t rounded = Round(wanted);
      const float miss = wanted - Widen(rounded);
      const float error = miss * miss + variance * lost * lost;
      if (step != 0 && !(error < least)) continue;
      least = error;
      best = {bits, rounded};
    }
    return best;
  }

  float Widen(uint16_t bits) const {
    return dtype_ == DType::kBF16 ? Bf16ToFloat(bits) : F16ToFloat(bits);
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

  // Returns the row's unit.
  float PackScales(const Encoding& encoding, const RowTerms& terms) {
    struct Group {
      float scale;
      float min;
      float zero;
    };
    thread_local std::vector<Group> groups;
    groups.clear();
    const int shift = segment_.shape.group_shift;
    const bool has_min = encoding.offset == Offset::kMin;
    const auto middle = static_cast<float>(1 << (encoding.bits - 1));
    float largest = 0;
    for (int col = 0, i = 0; col < segment_.cols; col += kStepCols << shift) {
      if (encoding.group_size > 0 && col == (i + 1) * encoding.group_size) ++i;
      const auto nested = [col](std::span<const float> blocks) {
        return blocks.empty() ? 1 : blocks[col / kNestedBlockSize];
      };
      const Group& group = groups.emplace_back(
          Group{.scale = terms.scales[i] * nested(terms.block_scales),
                .min = has_min ? terms.offsets[i] * nested(terms.block_mins) : 0,
                .zero = encoding.offset == Offset::kZeroPoint ? terms.offsets[i] : middle});
      largest = std::max({largest, std::abs(group.scale), std::abs(group.min) / 256});
    }

    const float unit = UnitFor(largest);
    const float per_unit = 1 / unit;
    const int words_per_row = traits_.scales == TileScales::kScale ? 1 : 2;
    for (int step = 0; const Group& group : groups) {
      const int index = 8 * (step % kTileSteps >> shift) + upper_row_;
      uint32_t* words = Words(step * kStepCols, traits_.code_bytes()) + index * words_per_row;
      step += 1 << shift;
      if (has_min) {
        const auto [scale, offset] =
            RoundTogether(group.scale * per_unit, -group.min * per_unit, 1 << encoding.bits);
        Put(words[0], scale);
        Put(words[1], offset);
        continue;
      }
      const uint16_t scale = RoundScale(group.scale * per_unit);
      Put(words[0], scale);
      if (traits_.scales == TileScales::kZeroPoint) {
        Put(words[1], static_cast<int>(group.zero)
                          << is_lower_ * LowerRowShift(segment_.shape.format));
      } else if (traits_.scales == TileScales::kAffine) {
        Put(words[1], Round(-group.zero * WidenScale(scale)));
      }
    }
    return unit;
  }

  float PackNested(const RowTerms& terms) {
    float largest = 0;
    for (const float factor : terms.block_scales) largest = std::max(largest, std::abs(factor));
    for (const float factor : terms.block_mins) largest = std::max(largest, std::abs(factor));
    const bool has_min = traits_.scales == TileScales::kNestedAffine;
    const float unit = UnitFor(largest * (has_min ? 16 : 128));
    for (int col = 0; col < segment_.cols; col += kStepCols) {
      const int step = col % kTileCols / kStepCols;
      uint32_t* words = Words(col, traits_.code_bytes()) + 2 * (step / 4 * 8 + upper_row_);
      const auto scale = static_cast<int>(terms.scales[col / kStepCols]);
      if (has_min) {
        Put(words[0], scale << step % 4 * 4);
        Put(words[1], static_cast<int>(terms.offsets[col / kStepCols]) << step % 4 * 4);
      } else {
        Put(words[step / 2 % 2], (scale + 128) << step % 2 * 8);
      }
      if (step != 0) continue;
      uint32_t* factors = Words(col, traits_.code_bytes() + kNestedBytes);
      const float scale_factor = terms.block_scales[col / kNestedBlockSize] / unit;
      Put(factors[2 * upper_row_], RoundScale(scale_factor));
      if (!has_min) continue;
      const float min_factor = -terms.block_mins[col / kNestedBlockSize] / unit;
      Put(factors[2 * upper_row_ + 1], Round(min_factor));
      Put(factors[16 + upper_row_], RestNibble(scale_factor, WidenScale(RoundScale(scale_factor))) |
                                        RestNibble(min_factor, Widen(Round(min_factor))) << 4);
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
  const int gap_;
  const double boost_;  // From a scale in units to the stored one.
  const double unboost_ = 1 / boost_;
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

// Moves the bits of a band's codes, which were packed as nibbles, to their places.
template <bool kIsBf16>
void ArrangeE2M1(const Segment& segment, char* band) {
  constexpr int kNumHalves = TraitsOf(TileFormat::kE2M1).code_bytes() / 2;
  for (int tile = 0; tile < segment.num_col_tiles() * kBandTiles; ++tile) {
    uint16_t halves[kNumHalves];
    char* codes = band + tile * segment.shape.bytes();
    std::memcpy(halves, codes, sizeof(halves));
    for (uint16_t& half : halves) {
      uint16_t arranged = 0;
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const E2M1Place place = PlaceOfE2M1(i, kIsBf16);
        arranged |= (half >> (4 * i + 3) & 1) << place.sign | (half >> 4 * i & 7)
                                                                  << place.magnitude;
      }
      half = arranged;
    }
    std::memcpy(codes, halves, sizeof(halves));
  }
}

}  // namespace

std::vector<SegmentSource> PlanSegments(const WeightSource& source, DType dtype) {
  std::vector<SegmentSource> sources;
  int first_row = 0;
  for (const WeightPart& part : source.parts) {
    SegmentSource next = {
        .segment = {.shape = ShapeFor(part, dtype), .first_row = first_row, .cols = source.cols}};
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
  if (segment.shape.format != TileFormat::kE2M1) return;
  (dtype == DType::kBF16 ? ArrangeE2M1<true> : ArrangeE2M1<false>)(segment, tiles);
}

}  // namespace baton::cuda
