// Turns the numbers, headers and codes of quantized_panels.h into vectors, a lane for each row.
// Highway includes this once per instruction set, hence the toggling guard.
#if defined(BATON_KERNELS_CPU_QUANTIZED_DECODERS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef BATON_KERNELS_CPU_QUANTIZED_DECODERS_INL_H_
#undef BATON_KERNELS_CPU_QUANTIZED_DECODERS_INL_H_
#else
#define BATON_KERNELS_CPU_QUANTIZED_DECODERS_INL_H_
#endif

#include <array>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/cpu/quantized_kernels.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {

using ByteTag = hn::Repartition<uint8_t, FloatTag>;
using Bytes = hn::Vec<ByteTag>;
inline constexpr ByteTag kBytes;

// A vector's worth of T from element `row` on, each widened to a lane of `tag`.
template <typename T, typename Tag>
HWY_INLINE hn::Vec<Tag> LoadPromoted(Tag tag, const uint8_t* from, int row) {
  return hn::PromoteTo(tag,
                       hn::LoadU(hn::Rebind<T, Tag>(), reinterpret_cast<const T*>(from) + row));
}

// The numbers of a vector of rows, from `row` on.
template <Number kNumber>
HWY_INLINE Floats LoadNumbers(const uint8_t* from, int row) {
  if constexpr (kNumber == Number::kF32) {
    return hn::LoadU(kFloats, reinterpret_cast<const float*>(from) + row);
  } else if constexpr (kNumber == Number::kF16) {
    return LoadPromoted<hwy::float16_t>(kFloats, from, row);
  } else if constexpr (kNumber == Number::kBF16) {
    return LoadPromoted<hwy::bfloat16_t>(kFloats, from, row);
  } else if constexpr (kNumber == Number::kE4M3) {
    return LoadE4M3(kFloats, from + row);
  } else if constexpr (kNumber == Number::kI8) {
    return hn::ConvertTo(kFloats, LoadPromoted<int8_t>(kInts, from, row));
  } else {
    const Ints bytes = LoadPromoted<uint8_t>(kInts, from, row);
    if constexpr (kNumber == Number::kE8M0) {
      // The smallest, 2^-127, is a subnormal float.
      return hn::BitCast(kFloats, hn::Max(hn::ShiftLeft<23>(bytes), hn::Set(kInts, 1 << 22)));
    } else if constexpr (kNumber == Number::kLowNibble) {
      return hn::ConvertTo(kFloats, hn::And(bytes, hn::Set(kInts, 15)));
    } else {
      return hn::ConvertTo(kFloats, kNumber == Number::kU8 ? bytes : hn::ShiftRight<4>(bytes));
    }
  }
}

// A stretch's header in floats. A weight is scale * (stored level - level_bias) - min.
class GroupScales {
 public:
  HWY_NOINLINE explicit GroupScales(const Stretch& stretch)
      : shift_(hwy::Num0BitsBelowLS1Bit_Nonzero32(stretch.format->group_cols)) {
    const PanelFormat& format = *stretch.format;
    const int groups = ((stretch.cols - 1) >> shift_) + 1;
    const uint8_t* first = stretch.data + format.nested_bytes();
    codes_ = first + groups * format.group_bytes();

    const uint8_t* block_scales = format.nested ? stretch.data : nullptr;
    Read(format.scale, {first, format.group_bytes(), groups, block_scales, scales_});
    if (format.offset == Offset::kNone) return;

    const bool nested_mins = format.nested && format.offset == Offset::kMin;
    const uint8_t* block_mins = nested_mins ? stretch.data + PanelBytesOf(Number::kF16) : nullptr;
    Read(format.offset_number,
         {first + format.offsets_start(), format.group_bytes(), groups, block_mins, mins_});
    if (format.offset != Offset::kZeroPoint) return;
    for (int i = 0; i < groups * kPanelRows; i += kLanes) {
      hn::Store(hn::Mul(hn::Load(kFloats, mins_ + i), hn::Load(kFloats, scales_ + i)), kFloats,
                mins_ + i);
    }
  }

  // Of every row, for the group that has column `col` of the stretch.
  const float* scales(int col) const { return scales_ + (col >> shift_) * kPanelRows; }
  const float* mins(int col) const { return mins_ + (col >> shift_) * kPanelRows; }
  // What follows the header.
  const uint8_t* codes() const { return codes_; }

 private:
  static constexpr int kMaxGroups = kStretchCols / 16;

  // The scales or the offsets of every group.
  struct Series {
    const uint8_t* from;
    int stride;
    int groups;
    const uint8_t* factors;  // Optional; a float16 for each row.
    float* to;
  };

  template <Number kNumber>
  static HWY_INLINE void Read(const Series series) {
    for (int row = 0; row < kPanelRows; row += kLanes) {
      const Floats factors =
          series.factors == nullptr ? Splat(1) : LoadNumbers<Number::kF16>(series.factors, row);
      HWY_UNROLL(1)
      for (int group = 0; group < series.groups; ++group) {
        const Floats numbers = LoadNumbers<kNumber>(series.from + group * series.stride, row);
        hn::Store(hn::Mul(numbers, factors), kFloats, series.to + group * kPanelRows + row);
      }
    }
  }

  static HWY_NOINLINE void Read(Number number, const Series& series) {
    switch (number) {
      case Number::kF32:
        return Read<Number::kF32>(series);
      case Number::kF16:
        return Read<Number::kF16>(series);
      case Number::kBF16:
        return Read<Number::kBF16>(series);
      case Number::kE4M3:
        return Read<Number::kE4M3>(series);
      case Number::kE8M0:
        return Read<Number::kE8M0>(series);
      case Number::kI8:
        return Read<Number::kI8>(series);
      case Number::kU8:
        return Read<Number::kU8>(series);
      case Number::kLowNibble:
        return Read<Number::kLowNibble>(series);
      case Number::kHighNibble:
        return Read<Number::kHighNibble>(series);
    }
  }

  HWY_ALIGN float scales_[kMaxGroups * kPanelRows];
  HWY_ALIGN float mins_[kMaxGroups * kPanelRows];
  const uint8_t* codes_;
  int shift_;
};

// A decoder gives the stored levels of one quad of a block, for a vector of rows. `quad` is a
// constant once the caller's loop is unrolled.
template <int kCodeBits>
struct IntegerDecoder {
  static constexpr int kBits = kCodeBits;
  static constexpr int kMaxLevel = (1 << kBits) - 1;

  static HWY_INLINE Bytes Decode(const uint8_t* block, int row, int quad) {
    const uint8_t* planes = block + row * kQuadCols;
    constexpr int kLow = LowBits(kBits);
    if constexpr (kBits == 8) {
      return hn::LoadU(kBytes, planes + quad * kPlaneBytes);
    } else if constexpr (kBits == kLow) {
      return Field(planes, kLow, quad, 0);
    } else {
      return hn::Or(Field(planes, kLow, quad, 0),
                    Field(planes + kLow * kPlaneBytes, kBits - kLow, quad, kLow));
    }
  }

 private:
  // Moves a quad's field to bit `position` of its bytes.
  static HWY_INLINE Bytes Field(const uint8_t* planes, int width, int quad, int position) {
    const hn::RebindToUnsigned<FloatTag> words;
    auto plane = hn::BitCast(words, hn::LoadU(kBytes, planes + PlaneOf(width, quad) * kPlaneBytes));
    const int shift = ShiftOf(width, quad) - position;
    if (shift > 0) plane = hn::ShiftRightSame(plane, shift);
    if (shift < 0) plane = hn::ShiftLeftSame(plane, -shift);
    return hn::BitCast(kBytes, hn::And(plane, hn::Set(words, FieldMask(width) << position)));
  }
};

template <Codebook kCodebook>
struct TableDecoder {
  static constexpr int kBits = 4;
  static constexpr int kBias = PanelFormat{.codebook = kCodebook}.level_bias();
  static constexpr int kMaxLevel = kCodebook == Codebook::kE2M1 ? 2 * kBias : 255;

  static HWY_INLINE Bytes Decode(const uint8_t* block, int row, int quad) {
    return hn::TableLookupBytes(hn::LoadDup128(kBytes, kTable.data()),
                                IntegerDecoder<4>::Decode(block, row, quad));
  }

 private:
  alignas(16) static constexpr std::array<uint8_t, 16> kTable = [] {
    std::array<uint8_t, 16> table{};
    for (int code = 0; code < 16; ++code) {
      table[code] = kBias + (kCodebook == Codebook::kE2M1 ? static_cast<int>(2 * kE2M1Levels[code])
                                                          : kIq4Levels[code]);
    }
    return table;
  }();
};

}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
