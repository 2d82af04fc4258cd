// Vector types and helpers that the kernels share. Highway includes this once per instruction set,
// hence the toggling guard.
#if defined(BATON_KERNELS_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef BATON_KERNELS_CPU_SIMD_INL_H_
#undef BATON_KERNELS_CPU_SIMD_INL_H_
#else
#define BATON_KERNELS_CPU_SIMD_INL_H_
#endif

#include <cstdint>
#include <limits>

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;
using IntTag = hn::RebindToSigned<FloatTag>;
using Ints = hn::Vec<IntTag>;

inline constexpr FloatTag kFloats;
inline constexpr IntTag kInts;
inline constexpr int kLanes = hn::MaxLanes(kFloats);
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Vector registers that a kernel may fill with running sums; its operands need the rest.
inline constexpr int kSumRegisters = HWY_TARGET == HWY_AVX3 ? 24 : 12;

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloats, value); }

// A whole vector, or the `count` floats that are left and then `padding`.
HWY_INLINE Floats LoadUpTo(const float* from, int count, float padding = 0) {
  if (HWY_LIKELY(count >= kLanes)) return hn::LoadU(kFloats, from);
  return hn::LoadNOr(Splat(padding), kFloats, from, count);
}

HWY_INLINE void StoreUpTo(Floats values, float* to, int count) {
  if (HWY_LIKELY(count >= kLanes)) {
    hn::StoreU(values, kFloats, to);
  } else {
    hn::StoreN(values, kFloats, to, count);
  }
}

// Widens E4M3 numbers exactly. Their fields, moved into a float16, make 2^-8 times their value,
// subnormal or not.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadE4M3(Tag tag, const uint8_t* from) {
  const hn::Rebind<int16_t, Tag> shorts;
  const auto codes = hn::LoadU(hn::Rebind<int8_t, Tag>(), reinterpret_cast<const int8_t*>(from));
  // The sign's copy would be the exponent's top bit.
  const auto bits =
      hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(shorts, codes)));
  return hn::Mul(hn::PromoteTo(tag, hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), bits)),
                 hn::Set(tag, 256.0F));
}

// exp(x) for x <= 0. Results too small to matter beside exp(0) become zero, because arithmetic on
// subnormal numbers is many times slower.
HWY_INLINE Floats SoftmaxExp(Floats x) {
  const Floats cutoff = Splat(-60.0F);
  return hn::IfThenZeroElse(hn::Lt(x, cutoff), hn::Exp(kFloats, hn::Max(cutoff, x)));
}

}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
