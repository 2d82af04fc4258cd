// Decodes tiles, in registers, into tensor-core operands. quantized/tile.h has their layout.
//
// At four bits a weight, an H100's memory delivers a pair of weights for every ten instructions
// that its lanes can issue. Most pairs take two: a mask and a multiply-add; see ExponentGap.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/small_float.cuh"
#include "kernels/cuda/quantized/tile.h"
#include "kernels/formats/encoding.h"

namespace baton::cuda {

inline constexpr int kHalfSteps = kTileSteps / 2;

// A lane's 16 pairs of one plane, for half of a tile.
template <int kBits>
struct Plane {
  __device__ void Load(const char* plane, int half) {
    const auto* all = reinterpret_cast<const uint32_t*>(plane);
    const uint32_t* first = all + half * kBits * kWarpSize + WordIndex(kBits, LaneIndex(), 0);
    if constexpr (kBits == 1) {
      words[0] = *first;
    } else if constexpr (kBits == 2) {
      reinterpret_cast<uint2&>(words) = *reinterpret_cast<const uint2*>(first);
    } else {
#pragma unroll
      for (int i = 0; i < kBits; i += 4) {
        reinterpret_cast<uint4&>(words[i]) = LoadPacked(first + i * kWarpSize);
      }
    }
  }

  __device__ uint32_t WordOf(int pair) const { return words[pair * kBits / 16]; }
  static constexpr int BitOf(int pair) { return pair * kBits % 16; }

  // `into`, with the pair's codes at `bit` of its halves.
  __device__ uint32_t Insert(int pair, int bit, uint32_t into) const {
    return MaskInto(ShiftLeft(WordOf(pair), bit - BitOf(pair)),
                    (((1U << kBits) - 1) << bit) * 0x10001, into);
  }

  alignas(16) uint32_t words[kBits];
};

// A pair of the power of two whose last bit is worth 1.
template <typename T>
inline constexpr uint32_t kIntegerBase = PowerOfTwoPair<T>(kMantissaBits<T>);

// The low nibbles of a word's halves, as numbers.
template <typename T>
__device__ inline uint32_t Nibbles(uint32_t word) {
  return SubtractPairs<T>(MaskInto(word, 0x000F000F, kIntegerBase<T>), kIntegerBase<T>);
}

// Their low bytes, less 128.
template <typename T>
__device__ inline uint32_t CentredBytes(uint32_t word) {
  const uint32_t sixteens = SubtractPairs<T>(Nibbles<T>(word >> 4), PowerOfTwoPair<T>(3));
  return MultiplyAddPairs<T>(sixteens, PowerOfTwoPair<T>(4), Nibbles<T>(word));
}

// Four of kIq4Levels, plus 128.
constexpr uint32_t Iq4Bytes(int first) {
  constexpr auto kLevels = kIq4Levels;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= static_cast<uint32_t>(kLevels[first + i] + 128) << 8 * i;
  return word;
}

// The same, for the low four nibbles of `codes`.
__device__ inline uint32_t LookUpIq4(uint32_t codes) {
  constexpr uint32_t kTable[] = {Iq4Bytes(0), Iq4Bytes(4), Iq4Bytes(8), Iq4Bytes(12)};
  const uint32_t index = codes & 0x7777;
  return PickBytes(PickBytes(kTable[0], kTable[1], index), PickBytes(kTable[2], kTable[3], index),
                   MaskInto(codes >> 1, 0x4444, 0x3210));
}

// One lane's share of half a tile. The whole warp makes one, from shared or global memory.
template <typename T, TileFormat kFormat>
class HalfTile {
 public:
  __device__ HalfTile(const char* tile, TileShape shape, int half)
      : scales_(tile + TraitsOf(kFormat).code_bytes()), shape_(shape), half_(half) {
    low_.Load(tile, half);
    if constexpr (kHighBits > 0) high_.Load(tile + kLowBits * kTileRows * kTileCols / 8, half);
  }

  // The weights of a step, but for their rows' scales. `step` must be a constant.
  __device__ uint4 Decode(int step) const {
    const Terms terms = TermsOf(step);
    return {Weights(terms, 4 * step), Weights(terms, 4 * step + 1), Weights(terms, 4 * step + 2),
            Weights(terms, 4 * step + 3)};
  }

 private:
  static constexpr int kLowBits = TraitsOf(kFormat).low_bits;
  static constexpr int kHighBits = TraitsOf(kFormat).high_bits;
  static constexpr int kMinGroupSteps = TraitsOf(kFormat).min_group_size / kStepCols;
  static constexpr TileScales kScales = TraitsOf(kFormat).scales;

  // See TileScales. Each word serves the lane's two rows.
  struct Terms {
    uint32_t scale = 0;
    uint32_t offset = 0;
  };

  template <typename Words>
  __device__ Words LoadScales(int index) const {
    return reinterpret_cast<const Words*>(scales_)[8 * index + LaneIndex() / 4];
  }

  static constexpr uint32_t kSigns = 0x80008000;

  // The middle integer code, for each of the two rows.
  __device__ static constexpr uint32_t Middles() {
    constexpr uint32_t kMiddle =
        kFormat == TileFormat::kIq4 ? 128 : 1 << (kLowBits + kHighBits - 1);
    return kMiddle | kMiddle << (16 + LowerRowShift(kFormat));
  }

  // For integer codes whose middle one is zero. The product is exact.
  __device__ static Terms Centred(uint32_t scale) {
    return {scale, MultiplyPairs<T>(scale, kSigns | Middles())};
  }

  // Both terms are larger than the weights that they make, so each is rounded just once, and the
  // offset gives the middle code back what the scale's rounding took.
  __device__ static Terms NestedAffine(uint32_t scales, uint32_t mins, uint2 factors,
                                       uint32_t rests) {
    const auto rest_of = [](uint32_t factor, uint32_t nibbles) {
      return MultiplyPairs<T>(
          factor, MultiplyAddPairs<T>(Nibbles<T>(nibbles), PowerOfTwoPair<T>(-kRestShift),
                                      kSigns | PowerOfTwoPair<T>(3 - kRestShift)));
    };
    const uint32_t rest = MultiplyPairs<T>(scales, rest_of(factors.x, rests));
    const uint32_t scale = MultiplyAddPairs<T>(scales, factors.x, rest);
    const uint32_t lost =
        SubtractPairs<T>(rest, MultiplyAddPairs<T>(scales ^ kSigns, factors.x, scale));
    const uint32_t small = MultiplyAddPairs<T>(
        lost, Middles(), MultiplyPairs<T>(mins, rest_of(factors.y, rests >> 4)));
    return {scale, MultiplyAddPairs<T>(mins, factors.y, small)};
  }

  __device__ Terms TermsOf(int step) const {
    const int first_step = half_ * kHalfSteps + step - step % kMinGroupSteps;
    const int group = first_step >> shape_.group_shift;
    if constexpr (kScales == TileScales::kScale) {
      return Centred(LoadScales<uint32_t>(group));
    } else if constexpr (kScales == TileScales::kAffine || kScales == TileScales::kZeroPoint) {
      const uint2 words = LoadScales<uint2>(group);
      return {words.x, words.y};
    } else if constexpr (kScales == TileScales::kNestedScale) {
      const uint2 words = LoadScales<uint2>(half_);
      const uint32_t scale = CentredBytes<T>((step < 2 ? words.x : words.y) >> step % 2 * 8);
      return Centred(MultiplyPairs<T>(scale, LoadScales<uint2>(2).x));
    } else if constexpr (kScales == TileScales::kNestedAffine) {
      const uint2 words = LoadScales<uint2>(half_);
      return NestedAffine(Nibbles<T>(words.x >> 4 * step), Nibbles<T>(words.y >> 4 * step),
                          LoadScales<uint2>(2), LoadScales<uint32_t>(6));
    } else {
      return {};
    }
  }

  __device__ uint32_t IntegerCodes(int pair) const {
    const uint32_t word = low_.WordOf(pair);
    if constexpr (kFormat == TileFormat::kIq4) {
      return PickBytes(LookUpIq4(word), LookUpIq4(word >> 16), 0x400 + pair % 4 * 0x101) & 0xFF00FF;
    } else if constexpr (kLowBits == 8) {
      return PickBytes(word, 0, 0x4240 + pair % 2 * 0x101);
    } else {
      const int bit = pair % 2 * LowerRowShift(kFormat);
      const uint32_t codes = low_.Insert(pair, bit, 0);
      return kHighBits > 0 ? high_.Insert(pair, bit + kLowBits, codes) : codes;
    }
  }

  __device__ uint32_t Weights(const Terms& terms, int pair) const {
    const bool is_lower = pair % 2 == 1;
    const uint32_t word = low_.WordOf(pair);
    const uint32_t scale = Repeat<T>(terms.scale, is_lower);
    if constexpr (kFormat == TileFormat::kPlain) {
      return word;
    } else if constexpr (kFormat == TileFormat::kE4M3) {
      return MultiplyPairs<T>(SpreadE4M3<T>(word, pair % 2, pair % 2 + 2), scale);
    } else if constexpr (kFormat == TileFormat::kE2M1) {
      const E2M1Place place = PlaceOfE2M1(pair % 4, kIsBf16<T>);
      return MultiplyPairs<T>(SpreadE2M1<T>(word, place.sign, place.magnitude), scale);
    } else if constexpr (kScales == TileScales::kZeroPoint) {
      const uint32_t zero = Repeat<T>(terms.offset, is_lower);
      return MultiplyPairs<T>(SubtractPairs<T>(IntegerCodes(pair), zero), scale);
    } else {
      return MultiplyAddPairs<T>(IntegerCodes(pair), scale, Repeat<T>(terms.offset, is_lower));
    }
  }

  Plane<kLowBits> low_;
  Plane<std::max(kHighBits, 1)> high_;
  const char* scales_;
  TileShape shape_;
  int half_;
};

// Calls `body` with `format` as an integral constant.
template <TileFormat kFormat = TileFormat::kInt2, typename Body>
__device__ inline void WithFormat(TileFormat format, Body body) {
  if constexpr (kFormat != TileFormat::kPlain) {
    constexpr auto kNext = static_cast<TileFormat>(static_cast<int>(kFormat) + 1);
    if (format != kFormat) return WithFormat<kNext>(format, body);
  }
  body(std::integral_constant<TileFormat, kFormat>{});
}

}  // namespace baton::cuda
