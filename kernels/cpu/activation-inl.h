// The activation functions of Linear. Highway includes this once per instruction set, hence the
// toggling guard.
#if defined(BATON_KERNELS_CPU_ACTIVATION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef BATON_KERNELS_CPU_ACTIVATION_INL_H_
#undef BATON_KERNELS_CPU_ACTIVATION_INL_H_
#else
#define BATON_KERNELS_CPU_ACTIVATION_INL_H_
#endif

#include <numbers>

#include "hwy/highway.h"
#include "kernels/cpu/simd-inl.h"
#include "kernels/ops.h"

HWY_BEFORE_NAMESPACE();
namespace baton::cpu::HWY_NAMESPACE {

// x * sigmoid(z)
HWY_INLINE Floats TimesSigmoid(Floats x, Floats z) {
  // Inside these bounds Exp neither overflows nor turns subnormal; outside, sigmoid is flat.
  const Floats exponent = hn::Clamp(hn::Neg(z), Splat(-60.0F), Splat(60.0F));
  return hn::Div(x, hn::Add(Splat(1.0F), hn::Exp(kFloats, exponent)));
}

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun: within 1e-7.
HWY_INLINE Floats NormalCdf(Floats x) {
  const Floats z = hn::Mul(hn::Abs(x), Splat(1 / std::numbers::sqrt2_v<float>));
  const Floats t = hn::Div(Splat(1.0F), hn::MulAdd(z, Splat(0.3275911F), Splat(1.0F)));
  Floats series = hn::Zero(kFloats);
  for (const float term :
       {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = hn::Mul(hn::Add(series, Splat(term)), t);
  }
  const Floats tail = hn::Mul(hn::Mul(series, Splat(0.5F)), SoftmaxExp(hn::Neg(hn::Mul(z, z))));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(kFloats)), tail, hn::Sub(Splat(1.0F), tail));
}

HWY_INLINE Floats Activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kSilu:
      return TimesSigmoid(x, x);
    case Activation::kGeluTanh: {
      // (1 + tanh(u)) / 2 is sigmoid(2 u).
      constexpr float kTwiceSqrt2OverPi = 1.5957691216057308F;
      const Floats cubic = hn::MulAdd(hn::Mul(x, x), hn::Mul(x, Splat(0.044715F)), x);
      return TimesSigmoid(x, hn::Mul(cubic, Splat(kTwiceSqrt2OverPi)));
    }
    case Activation::kGeluErf:
      return hn::Mul(x, NormalCdf(x));
    case Activation::kRelu:
      return hn::ZeroIfNegative(x);
  }
  return x;
}

}  // namespace baton::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
