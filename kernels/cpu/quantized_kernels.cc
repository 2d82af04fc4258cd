// A block of weights is decoded into registers once, and every token then passes by it. So one
// kernel serves any batch: a single token costs little more than reading the weights, and a prompt
// little more than the dot products.
#include "kernels/cpu/quantized_kernels.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/host.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/quantized_kernels.cc"
#include "hwy/foreach_target.h"
// Per-target headers follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/quantized_amx-inl.h"
#include "kernels/cpu/quantized_decoders-inl.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {
namespace {

// KernelsFor keeps processors without VNNI away from the AVX-512 kernels.
constexpr bool kHasVnni = HWY_TARGET == HWY_AVX3;
// Vectors of rows whose weights the registers hold at a time.
constexpr int kVectors = HWY_TARGET == HWY_AVX3 ? 2 : 1;
// Sums that advance side by side, to hide the latency of a multiply-add.
constexpr int kChains = 4 * kVectors;

// Fetches the stretch after this one, a block's share at a time.
class Prefetcher {
 public:
  Prefetcher(const Stretch& stretch, const uint8_t* codes, int block_bytes) {
    const int blocks = stretch.cols / kBlockCols;
    next_ = codes + blocks * block_bytes;
    share_ = RoundUp(static_cast<int>(next_ - stretch.data) / blocks, kLineBytes);
  }

  HWY_INLINE void FetchShare() {
    HWY_UNROLL(1)
    for (const uint8_t* end = next_ + share_; next_ != end; next_ += kLineBytes) {
      __builtin_prefetch(next_, /*rw=*/0, /*locality=*/2);
    }
  }

 private:
  static constexpr int kLineBytes = 64;

  const uint8_t* next_;
  int share_;
};

// The exact sum, in each lane, of kQuads quads of stored levels times input levels.
template <int kMaxLevel, int kQuads>
class Dot {
 public:
  // Without VNNI two products must fit 16 bits, so levels above 127 are made signed, and their
  // signs moved to the inputs. The sum is then that of the levels less kExcess.
  static constexpr int kExcess = !kHasVnni && kMaxLevel > 127 ? 128 : 0;

  HWY_INLINE void Start(int32_t start) { sum_ = hn::Set(kInts, start); }

  // Quads come in order, from 0.
  HWY_INLINE void Add([[maybe_unused]] int quad, Bytes levels, Ints inputs) {
#if HWY_TARGET == HWY_AVX3
    // As assembly, it spares every kernel a Highway target of its own.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum_.raw) : "v"(levels.raw), "v"(inputs.raw));
#else
    const hn::RebindToSigned<ByteTag> signed_bytes;
    auto factors = hn::BitCast(signed_bytes, inputs);
    if constexpr (kExcess != 0) {
      const auto centered = hn::BitCast(signed_bytes, hn::Xor(levels, hn::Set(kBytes, 0x80)));
      factors = hn::IfNegativeThenNegOrUndefIfZero(centered, factors);
      levels = hn::BitCast(kBytes, hn::Abs(centered));
    }
    // As many quads as cannot overflow are summed in 16 bits.
    constexpr int kRun = INT16_MAX / (2 * INT8_MAX * (kExcess != 0 ? kExcess : kMaxLevel));
    const auto pairs = hn::SatWidenMulPairwiseAdd(ShortTag(), levels, factors);
    run_ = quad % kRun == 0 ? pairs : hn::Add(run_, pairs);
    if ((quad + 1) % kRun == 0 || quad + 1 == kQuads) {
      sum_ = hn::Add(sum_, hn::WidenMulPairwiseAdd(kInts, run_, hn::Set(ShortTag(), 1)));
    }
#endif
  }

  HWY_INLINE Floats sum() const { return hn::ConvertTo(kFloats, sum_); }

 private:
  using ShortTag = hn::Repartition<int16_t, FloatTag>;

  Ints sum_;
  hn::Vec<ShortTag> run_;
};

// One block of kVectors vectors of rows, decoded. It has kGroups groups, with mins or without.
template <typename Decoder, int kGroups, bool kMins>
class IntegerTile {
 public:
  using Input = RoundedBlock;
  static constexpr int kCols = kBlockCols;
  static constexpr int kBlockBytes = Decoder::kBits * kPlaneBytes;
  // Without VNNI the chains are of additions, which are quick.
  static constexpr int kTokens = kHasVnni ? kChains / (kVectors * kGroups) : 1;

  HWY_INLINE IntegerTile(const uint8_t* block, const GroupScales& header, int col, int first_row) {
    HWY_UNROLL(2)
    for (int vector = 0; vector < kVectors; ++vector) {
      const int row = first_row + vector * kLanes;
      HWY_UNROLL(8)
      for (int quad = 0; quad < kBlockQuads; ++quad) {
        levels_[vector][quad] = Decoder::Decode(block, row, quad);
      }
      HWY_UNROLL(2)
      for (int group = 0; group < kGroups; ++group) {
        const int group_col = col + group * kQuads * kQuadCols;
        const Floats scales = hn::Load(kFloats, header.scales(group_col) + row);
        scales_[vector][group] = scales;
        if constexpr (kMins) {
          const Floats mins = hn::Load(kFloats, header.mins(group_col) + row);
          mins_[vector][group] = kExcess == 0 ? mins : hn::NegMulAdd(Splat(kExcess), scales, mins);
        }
      }
    }
  }

  template <int kCount>
  HWY_INLINE void Multiply(const RoundedBlock* in, float* sums) const {
    GroupDot dots[kCount][kVectors][kGroups];
    HWY_UNROLL(8)
    for (int quad = 0; quad < kQuads; ++quad) {
      HWY_UNROLL(8)
      for (int i = 0; i < kCount * kGroups; ++i) {
        const int token = i / kGroups;
        const int group = i % kGroups;
        int32_t inputs = 0;
        std::memcpy(&inputs, in[token].levels + (group * kQuads + quad) * kQuadCols, kQuadCols);
        HWY_UNROLL(2)
        for (int vector = 0; vector < kVectors; ++vector) {
          GroupDot& dot = dots[token][vector][group];
          // An excess is the very bias that `start` would make up for.
          if (quad == 0) dot.Start(kMins || kExcess != 0 ? 0 : in[token].groups[group].start);
          dot.Add(quad, levels_[vector][group * kQuads + quad], hn::Set(kInts, inputs));
        }
      }
    }
    HWY_UNROLL(4)
    for (int token = 0; token < kCount; ++token) AddScaled(dots[token], in[token], sums, token);
  }

  static void ReadRow(const Stretch& stretch, int row, float* out) {
    const GroupScales header(stretch);
    const int lane = row % kLanes;
    const int bias = stretch.format->level_bias();
    const bool has_mins = stretch.format->offset != Offset::kNone;
    for (int col = 0; col < stretch.cols; col += kQuadCols) {
      HWY_ALIGN uint8_t levels[kLanes][kQuadCols];
      const uint8_t* block = header.codes() + col / kBlockCols * kBlockBytes;
      hn::Store(Decoder::Decode(block, row - lane, col % kBlockCols / kQuadCols), kBytes,
                &levels[0][0]);
      const float min = has_mins ? header.mins(col)[row] : 0;
      for (int i = 0; i < kQuadCols; ++i) {
        out[col + i] = header.scales(col)[row] * static_cast<float>(levels[lane][i] - bias) - min;
      }
    }
  }

 private:
  static constexpr int kQuads = kBlockQuads / kGroups;
  using GroupDot = Dot<Decoder::kMaxLevel, kQuads>;
  static constexpr int kExcess = GroupDot::kExcess;

  HWY_INLINE void AddScaled(const GroupDot (&dots)[kVectors][kGroups], const RoundedBlock& in,
                            float* sums, int token) const {
    const Floats in_scale = Splat(in.scale);
    Floats in_sums[kGroups];
    for (int group = 0; kMins && group < kGroups; ++group) {
      in_sums[group] = Splat(in.groups[group].sum);
    }
    HWY_UNROLL(2)
    for (int vector = 0; vector < kVectors; ++vector) {
      Floats total = hn::Mul(dots[vector][0].sum(), scales_[vector][0]);
      if constexpr (kGroups == 2) {
        total = hn::MulAdd(dots[vector][1].sum(), scales_[vector][1], total);
      }
      for (int group = 0; kMins && group < kGroups; ++group) {
        total = hn::NegMulAdd(in_sums[group], mins_[vector][group], total);
      }
      float* to = sums + token * kPanelRows + vector * kLanes;
      hn::Store(hn::MulAdd(total, in_scale, hn::Load(kFloats, to)), kFloats, to);
    }
  }

  Bytes levels_[kVectors][kBlockQuads];
  Floats scales_[kVectors][kGroups];
  Floats mins_[kVectors][kGroups];
};

// A quarter of a block of kVectors vectors of rows, widened to float.
template <Number kCode>
class FloatTile {
 public:
  using Input = FloatBlock;
  static constexpr int kCols = 8;
  static constexpr int kBlockBytes = kBlockCols * PanelBytesOf(kCode);
  static constexpr int kTokens = kChains / kVectors;

  HWY_INLINE FloatTile(const uint8_t* block, const GroupScales& header, int col, int first_row)
      : first_col_(col % kBlockCols) {
    HWY_UNROLL(2)
    for (int vector = 0; vector < kVectors; ++vector) {
      const int row = first_row + vector * kLanes;
      HWY_UNROLL(8)
      for (int i = 0; i < kCols; ++i) {
        values_[vector][i] =
            LoadNumbers<kCode>(block + (first_col_ + i) * PanelBytesOf(kCode), row);
      }
      scales_[vector] = hn::Load(kFloats, header.scales(col) + row);
    }
  }

  template <int kCount>
  HWY_INLINE void Multiply(const FloatBlock* in, float* sums) const {
    Floats dots[kCount * kVectors];
    HWY_UNROLL(8)
    for (int col = 0; col < kCols; ++col) {
      HWY_UNROLL(8)
      for (int i = 0; i < kCount * kVectors; ++i) {
        const Floats x = Splat(in[i / kVectors].values[first_col_ + col]);
        const Floats values = values_[i % kVectors][col];
        dots[i] = col == 0 ? hn::Mul(x, values) : hn::MulAdd(x, values, dots[i]);
      }
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kCount * kVectors; ++i) {
      float* to = sums + i / kVectors * kPanelRows + i % kVectors * kLanes;
      hn::Store(hn::MulAdd(dots[i], scales_[i % kVectors], hn::Load(kFloats, to)), kFloats, to);
    }
  }

  static void ReadRow(const Stretch& stretch, int row, float* out) {
    const GroupScales header(stretch);
    const int lane = row % kLanes;
    for (int col = 0; col < stretch.cols; ++col) {
      const Floats values =
          LoadNumbers<kCode>(header.codes() + col * PanelBytesOf(kCode), row - lane);
      out[col] = hn::ExtractLane(values, lane) * header.scales(col)[row];
    }
  }

 private:
  int first_col_;
  Floats values_[kVectors][kCols];
  Floats scales_[kVectors];
};

// Multiplies the tokens from `first_token` on.
template <typename Tile>
HWY_NOINLINE void MultiplyTokens(const Stretch& stretch, const GroupScales& header,
                                 const void* input, int first_token, int tokens, float* sums) {
  const uint8_t* block = header.codes();
  const auto* in = static_cast<const Tile::Input*>(input);
  Prefetcher prefetcher(stretch, block, Tile::kBlockBytes);
  for (int start = 0; start < stretch.cols; start += kBlockCols) {
    prefetcher.FetchShare();
    HWY_UNROLL(1)
    for (int col = start; col < start + kBlockCols; col += Tile::kCols) {
      HWY_UNROLL(1)
      for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
        const Tile tile(block, header, col, row);
        int64_t token = first_token;
        for (; Tile::kTokens > 1 && token + Tile::kTokens <= tokens; token += Tile::kTokens) {
          tile.template Multiply<Tile::kTokens>(in + token, sums + token * kPanelRows + row);
        }
        HWY_UNROLL(1)
        for (; token < tokens; ++token) {
          tile.template Multiply<1>(in + token, sums + token * kPanelRows + row);
        }
      }
    }
    block += Tile::kBlockBytes;
    in += tokens;
  }
}

template <typename Tile>
void MultiplyStretch(const Stretch& stretch, const void* input, int tokens, float* sums) {
  MultiplyTokens<Tile>(stretch, GroupScales(stretch), input, 0, tokens, sums);
}

#if HWY_TARGET == HWY_AVX3
template <typename Decoder, bool kMins>
void MultiplyStretchOnTiles(const Stretch& stretch, const void* input, int tokens, float* sums) {
  using Tile = IntegerTile<Decoder, 1, kMins>;
  const GroupScales header(stretch);
  const int tiled_tokens = tokens - tokens % kAmxTokens;
  if (tiled_tokens > 0) {
    const int blocks = stretch.cols / kBlockCols;
    amx::Product<kMins> product(header, blocks, static_cast<const RoundedBlock*>(input), tokens);
    const Bytes bias = hn::Set(kBytes, stretch.format->level_bias());
    Prefetcher prefetcher(stretch, header.codes(), Tile::kBlockBytes);
    for (int block = 0; block < blocks; ++block) {
      prefetcher.FetchShare();
      const uint8_t* codes = header.codes() + block * Tile::kBlockBytes;
      HWY_UNROLL(1)
      for (int row = 0; row < kPanelRows; row += kLanes) {
        HWY_UNROLL(8)
        for (int quad = 0; quad < kBlockQuads; ++quad) {
          hn::Store(hn::Sub(Decoder::Decode(codes, row, quad), bias), kBytes,
                    product.levels(block, quad, row));
        }
      }
    }
    product.AddTo(sums);
  }
  if (tiled_tokens < tokens)
    MultiplyTokens<Tile>(stretch, header, input, tiled_tokens, tokens, sums);
}
#endif

// For groups of whole blocks. With smaller ones, scaling is most of the work, and AMX would not
// pay.
template <typename Decoder, bool kMins>
auto WholeBlockKernel() {
#if HWY_TARGET == HWY_AVX3
  if (EnableAmx()) return &MultiplyStretchOnTiles<Decoder, kMins>;
#endif
  return &MultiplyStretch<IntegerTile<Decoder, 1, kMins>>;
}

template <Number kCode>
StretchKernels FloatKernels() {
  return {MultiplyStretch<FloatTile<kCode>>, FloatTile<kCode>::ReadRow};
}

template <typename Decoder, bool kMayHaveMins = true>
StretchKernels IntegerKernels(const PanelFormat& format) {
  const auto read_row = IntegerTile<Decoder, 1, false>::ReadRow;
  const bool halves = format.group_cols < kBlockCols;
  if constexpr (kMayHaveMins) {
    if (format.offset != Offset::kNone) {
      if constexpr (Decoder::kBits == 2) {
        if (halves) return {MultiplyStretch<IntegerTile<Decoder, 2, true>>, read_row};
      }
      return {WholeBlockKernel<Decoder, true>(), read_row};
    }
  }
  if (halves) return {MultiplyStretch<IntegerTile<Decoder, 2, false>>, read_row};
  return {WholeBlockKernel<Decoder, false>(), read_row};
}

StretchKernels ChooseKernels(const PanelFormat& format) {
  if (format.widened) {
    if (format.code == Number::kE4M3) return FloatKernels<Number::kE4M3>();
    if (format.code == Number::kBF16) return FloatKernels<Number::kBF16>();
    if (format.code == Number::kF16) return FloatKernels<Number::kF16>();
    return FloatKernels<Number::kF32>();
  }
  if (format.codebook == Codebook::kE2M1) {
    return IntegerKernels<TableDecoder<Codebook::kE2M1>, false>(format);
  }
  if (format.codebook == Codebook::kIq4) {
    return IntegerKernels<TableDecoder<Codebook::kIq4>, false>(format);
  }
  switch (format.bits) {
    case 2:
      return IntegerKernels<IntegerDecoder<2>>(format);
    case 3:
      return IntegerKernels<IntegerDecoder<3>>(format);
    case 4:
      return IntegerKernels<IntegerDecoder<4>>(format);
    case 5:
      return IntegerKernels<IntegerDecoder<5>>(format);
    case 6:
      return IntegerKernels<IntegerDecoder<6>>(format);
    default:
      return IntegerKernels<IntegerDecoder<8>>(format);
  }
}

}  // namespace
}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace baton::cpu {
namespace {

HWY_EXPORT(ChooseKernels);

}  // namespace

StretchKernels KernelsFor(const PanelFormat& format) {
#if HWY_TARGETS & HWY_AVX3
  // Skylake has AVX-512 but no VNNI.
  if (__builtin_cpu_supports("avx512f") && !__builtin_cpu_supports("avx512vnni")) {
    return N_AVX2::ChooseKernels(format);
  }
#endif
  return HWY_DYNAMIC_DISPATCH(ChooseKernels)(format);
}

}  // namespace baton::cpu
#endif
