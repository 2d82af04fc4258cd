// The integer dot products of a prompt on Intel's AMX tiles. They are exact, and are scaled by the
// same operations as without tiles, so a token's bits do not depend on the way it took.
// Highway includes this once per instruction set, hence the toggling guard.
#if defined(BATON_KERNELS_CPU_QUANTIZED_AMX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef BATON_KERNELS_CPU_QUANTIZED_AMX_INL_H_
#undef BATON_KERNELS_CPU_QUANTIZED_AMX_INL_H_
#else
#define BATON_KERNELS_CPU_QUANTIZED_AMX_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"
#include "kernels/cpu/quantized_decoders-inl.h"
#include "kernels/cpu/quantized_kernels.h"
#include "kernels/cpu/simd-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE::amx {

// Each kind has two tiles, which blocks use in turn so that one need not wait for the last.
inline constexpr int kDotsTile = 0;     // [kAmxTokens][kLanes] of int32.
inline constexpr int kInputsTile = 2;   // [kAmxTokens][kBlockCols] of int8.
inline constexpr int kWeightsTile = 4;  // [kBlockQuads][kLanes][kQuadCols] of 8 bits.

inline void ConfigureThread() {
  struct alignas(64) Config {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, kBlockCols, kBlockCols, 64, 64};
    uint8_t rows[16] = {kAmxTokens, kAmxTokens, kAmxTokens, kAmxTokens, kBlockQuads, kBlockQuads};
  };
  static constexpr Config kConfig;
  thread_local bool configured = false;
  if (!configured) asm volatile("ldtilecfg %0" : : "m"(kConfig));
  configured = true;
}

template <int kTile>
HWY_INLINE void Load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
HWY_INLINE void Store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

// dots = inputs * weights
template <int kDots, int kInputs, int kWeights, bool kUnsignedWeights>
HWY_INLINE void Multiply() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kDots));
  if constexpr (kUnsignedWeights) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kDots), "i"(kInputs), "i"(kWeights));
  } else {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kDots), "i"(kInputs), "i"(kWeights));
  }
}

// A stretch whose groups are whole blocks, times some tokens. A job is kAmxTokens tokens times a
// vector of rows. While the tiles work through one job's blocks, the vector units scale the last
// job's.
template <bool kMins>
class Product {
 public:
  static constexpr int kMaxBlocks = kStretchCols / kBlockCols;

  // `in` is [blocks][tokens].
  Product(const GroupScales& header, int blocks, const RoundedBlock* in, int tokens)
      : header_(header), blocks_(blocks), in_(in), tokens_(tokens) {}

  // For the caller to fill. With mins it takes the stored levels, and without, the signed ones.
  uint8_t* levels(int block, int quad, int row) { return levels_[block][quad][row]; }

  // Adds the products of as many whole tiles of tokens as there are.
  HWY_NOINLINE void AddTo(float* sums) {
    ConfigureThread();
    const int num_jobs = tokens_ / kAmxTokens * kJobsPerTokenTile;
    Step</*kMultiplies=*/true, /*kScales=*/false>(0, sums);
    for (int job = 1; job < num_jobs; ++job) Step<true, true>(job, sums);
    Step<false, true>(num_jobs, sums);
  }

 private:
  static constexpr int kJobsPerTokenTile = kPanelRows / kLanes;

  static int FirstToken(int job) { return job / kJobsPerTokenTile * kAmxTokens; }
  static int FirstRow(int job) { return job % kJobsPerTokenTile * kLanes; }

  // Multiplies `job`, and scales the one before it.
  template <bool kMultiplies, bool kScales>
  HWY_INLINE void Step(int job, float* sums) {
    Floats totals[kAmxTokens];
    if constexpr (kScales) {
      sums += FirstToken(job - 1) * kPanelRows + FirstRow(job - 1);
      HWY_UNROLL(16)
      for (int i = 0; i < kAmxTokens; ++i) totals[i] = hn::Load(kFloats, sums + i * kPanelRows);
    }
    for (int block = 0, blocks = blocks_; block < blocks; block += 2) {
      StepBlock<kMultiplies, kScales, 0>(job, block, totals);
      if (block + 1 < blocks) StepBlock<kMultiplies, kScales, 1>(job, block + 1, totals);
    }
    if constexpr (kScales) {
      HWY_UNROLL(16)
      for (int i = 0; i < kAmxTokens; ++i) hn::Store(totals[i], kFloats, sums + i * kPanelRows);
    }
  }

  template <bool kMultiplies, bool kScales, int kTurn>
  HWY_INLINE void StepBlock(int job, int block, Floats (&totals)[kAmxTokens]) {
    const RoundedBlock* in = in_ + block * tokens_;
    if constexpr (kMultiplies) {
      Load<kInputsTile + kTurn>(in[FirstToken(job)].levels, sizeof(RoundedBlock));
      Load<kWeightsTile + kTurn>(levels(block, 0, FirstRow(job)), kPlaneBytes);
      Multiply<kDotsTile + kTurn, kInputsTile + kTurn, kWeightsTile + kTurn, kMins>();
    }
    if constexpr (kScales) Scale(block, FirstRow(job - 1), in + FirstToken(job - 1), totals);
    if constexpr (kMultiplies) Store<kDotsTile + kTurn>(dots_[block], sizeof(dots_[0][0]));
  }

  HWY_INLINE void Scale(int block, int row, const RoundedBlock* in,
                        Floats (&totals)[kAmxTokens]) const {
    const Floats scales = hn::Load(kFloats, header_.scales(block * kBlockCols) + row);
    const Floats mins =
        kMins ? hn::Load(kFloats, header_.mins(block * kBlockCols) + row) : hn::Zero(kFloats);
    const auto& dots = dots_[block];
    HWY_UNROLL(16)
    for (int i = 0; i < kAmxTokens; ++i) {
      Floats term = hn::Mul(hn::ConvertTo(kFloats, hn::Load(kInts, dots[i])), scales);
      if constexpr (kMins) term = hn::NegMulAdd(Splat(in[i].groups[0].sum), mins, term);
      totals[i] = hn::MulAdd(term, Splat(in[i].scale), totals[i]);
    }
  }

  HWY_ALIGN uint8_t levels_[kMaxBlocks][kBlockQuads][kPanelRows][kQuadCols];
  HWY_ALIGN int32_t dots_[kMaxBlocks][kAmxTokens][kLanes];
  const GroupScales& header_;
  int blocks_;
  const RoundedBlock* in_;
  int tokens_;
};

}  // namespace baton::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();
#endif

#endif
