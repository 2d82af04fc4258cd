// The feed-forward's non-linearities.
#pragma once

#include "kernels/ops.h"

namespace baton::cuda {

__device__ inline float Sigmoid(float x) { return __fdividef(1.0F, 1.0F + __expf(-x)); }

__device__ inline float Activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kSilu:
      return x * Sigmoid(x);
    case Activation::kGeluTanh:
      // (1 + tanh(u)) / 2 = sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
      return x * Sigmoid(1.5957691216F * (x + 0.044715F * x * x * x));
    case Activation::kGeluErf:
      return x * normcdff(x);
    case Activation::kRelu:
      return fmaxf(x, 0.0F);
    case Activation::kNone:
      break;
  }
  return x;
}

}  // namespace baton::cuda
