// Combining the results of attention over parts of the keys.
#pragma once

#include <cmath>

#include "kernels/cuda/attention/warp_attention.cuh"

namespace baton::cuda {

// Four columns of a row of attention over some of its keys.
struct Partial {
  float4 output;
  float weight;  // log2 of the softmax's denominator.
};

// Combines load(0), ..., load(count - 1), in that order. The loads of a batch are independent, so
// they cost one trip to memory.
template <int kBatch, typename Load>
__device__ Partial Merge(int count, Load load) {
  float4 sum = {};
  float total = 0;
  float best = -INFINITY;
  for (int first = 0; first < count; first += kBatch) {
    Partial parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      parts[i] = first + i < count ? load(first + i) : Partial{{}, -INFINITY};
    }
#pragma unroll
    for (const Partial& part : parts) {
      if (part.weight == -INFINITY) continue;
      const float new_best = fmaxf(best, part.weight);
      const float keep = Exp2(best - new_best);
      const float add = Exp2(part.weight - new_best);
      sum = {sum.x * keep + part.output.x * add, sum.y * keep + part.output.y * add,
             sum.z * keep + part.output.z * add, sum.w * keep + part.output.w * add};
      total = total * keep + add;
      best = new_best;
    }
  }
  const float scale = total == 0 ? 0 : __fdividef(1, total);
  return {{sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale}, best + __log2f(total)};
}

}  // namespace baton::cuda
