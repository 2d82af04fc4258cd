// Decodes tiles, in registers, into tensor-core operands. quantized/tile.h has their layout.
//
// At four bits a weight, an H100's memory delivers a pair of weights for every ten instructions
// that its lanes can issue. So no code is converted: it is masked into the mantissa of a constant.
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

// Bytes 0 and 2 of `word`, plus CodeBias.
template <typename T>
__device__ inline uint32_t BiasedBytes(uint32_t word) {
  if constexpr (kIsBf16<T>) {
    // The eighth bit falls into the exponent, and doubles the constant.
    return SubtractPairs<T>(MaskInto(word, 0x007F007F, kIntegerBase<T>),
                            MaskInverseInto(word, 0x00800080, kIntegerBase<T>));
  } else {
    return MaskInto(word, 0x00FF00FF, kIntegerBase<T>);
  }
}

// A pair of the middle code of kBits, plus CodeBias.
template <typename T, int kBits>
inline constexpr uint32_t kBiasedMiddle =
    kIsBf16<T> && kBits == 8 ? 0 : kIntegerBase<T> + (0x10001 << (kBits - 1));

// Bytes 0 and 2 of `word`, less 128.
template <typename T>
__device__ inline uint32_t CentredBytes(uint32_t word) {
  const uint32_t biased = BiasedBytes<T>(word);
  return kIsBf16<T> ? biased : SubtractPairs<T>(biased, kBiasedMiddle<T, 8>);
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

  // A weight is (code - zero) * scale + offset. Each word serves the lane's two rows.
  struct Terms {
    uint32_t scale = 0;
    uint32_t zero = 0;
    uint32_t offset = 0;
  };

  template <typename Words>
  __device__ Words LoadScales(int index) const {
    return reinterpret_cast<const Words*>(scales_)[8 * index + LaneIndex() / 4];
  }

  __device__ Terms TermsOf(int step) const {
    const int first_step = half_ * kHalfSteps + step - step % kMinGroupSteps;
    const int group = first_step >> shape_.group_shift;
    constexpr uint32_t kMiddle = kBiasedMiddle<T, std::min(kLowBits + kHighBits, 8)>;
    if constexpr (kScales == TileScales::kScale) {
      return {LoadScales<uint32_t>(group), kMiddle};
    } else if constexpr (kScales == TileScales::kAffine) {
      const uint2 words = LoadScales<uint2>(group);
      return {words.x, shape_.has_min ? kMiddle : words.y, shape_.has_min ? words.y : 0};
    } else if constexpr (kScales == TileScales::kNestedScale) {
      const uint2 words = LoadScales<uint2>(half_);
      const uint32_t scale = CentredBytes<T>((step < 2 ? words.x : words.y) >> step % 2 * 8);
      return {MultiplyPairs<T>(scale, LoadScales<uint2>(2).x), kMiddle};
    } else if constexpr (kScales == TileScales::kNestedAffine) {
      const uint2 words = LoadScales<uint2>(half_);
      const uint2 factors = LoadScales<uint2>(2);
      const auto nibbles = [step](uint32_t word) {
        return SubtractPairs<T>(MaskInto(word >> 4 * step, 0x000F000F, kIntegerBase<T>),
                                kIntegerBase<T>);
      };
      return {MultiplyPairs<T>(nibbles(words.x), factors.x), kIntegerBase<T>,
              MultiplyPairs<T>(nibbles(words.y), factors.y)};
    } else {
      return {};
    }
  }

  __device__ uint32_t BiasedCodes(int pair) const {
    if constexpr (kLowBits == 8) {
      return BiasedBytes<T>(low_.WordOf(pair) >> low_.BitOf(pair));
    } else {
      const uint32_t codes = low_.Insert(pair, 0, kIntegerBase<T>);
      return kHighBits > 0 ? high_.Insert(pair, kLowBits, codes) : codes;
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
      return MultiplyPairs<T>(SpreadE2M1<T>(word, low_.BitOf(pair)), scale);
    } else if constexpr (kFormat == TileFormat::kIq4) {
      const uint32_t bytes =
          PickBytes(LookUpIq4(word), LookUpIq4(word >> 16), 0x400 + pair % 4 * 0x101);
      return MultiplyPairs<T>(CentredBytes<T>(bytes), scale);
    } else {
      const uint32_t level = SubtractPairs<T>(BiasedCodes(pair), Repeat<T>(terms.zero, is_lower));
      return MultiplyAddPairs<T>(level, scale, Repeat<T>(terms.offset, is_lower));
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
