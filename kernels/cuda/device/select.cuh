// Finding the best of a row of logits, and thresholds among them, with a whole block and no sort.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/device/reduce.cuh"

namespace baton::cuda {

inline constexpr int kRowThreads = 1024;

// An unsigned integer that orders as the float does.
__device__ inline uint32_t OrderedBits(float value) {
  const uint32_t bits = __float_as_uint(value);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

__device__ inline float FromOrderedBits(uint32_t bits) {
  return __uint_as_float((bits >> 31) != 0 ? bits & 0x7FFFFFFF : ~bits);
}

// A scored token as one integer. Larger is better: a higher score, then a lower id. 0 is none.
using Candidate = unsigned long long;

__device__ inline Candidate MakeCandidate(float score, int token) {
  return Candidate{OrderedBits(score)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ inline float ScoreOf(Candidate candidate) { return FromOrderedBits(candidate >> 32); }
__device__ inline int TokenOf(Candidate candidate) { return ~static_cast<uint32_t>(candidate); }

// One row of logits. Thread t owns the tokens t, t + kRowThreads, ...
struct Logits {
  // NaN reads as minus infinity, and -0 as 0, so that logits are totally ordered.
  __device__ static float Clean(float logit) { return fmaxf(logit, -INFINITY) + 0.0F; }

  __device__ float operator[](int token) const { return Clean(data[token]); }

  // Calls body(token, logit) for this thread's tokens, with many loads in flight.
  template <typename Body>
  __device__ void ForEach(Body body) const {
    constexpr int kUnroll = 16;
    for (int first = threadIdx.x; first < size; first += kUnroll * kRowThreads) {
      float loaded[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        loaded[i] = first + i * kRowThreads < size ? data[first + i * kRowThreads] : 0;
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (first + i * kRowThreads < size) body(first + i * kRowThreads, Clean(loaded[i]));
      }
    }
  }

  // The best of this thread's tokens.
  __device__ Candidate OwnBest() const {
    float best = -INFINITY;
    int best_token = threadIdx.x;
    ForEach([&](int token, float logit) {
      if (logit > best) {
        best = logit;
        best_token = token;
      }
    });
    return best_token < size ? MakeCandidate(best, best_token) : 0;
  }

  const float* data;
  int size;
};

inline constexpr uint32_t kBins = 2 * kRowThreads;

// One for all of a kernel's selections.
__device__ inline uint32_t* Histogram() {
  __shared__ uint32_t histogram[kBins];
  return histogram;
}

struct Identity {
  __device__ float operator()(float logit) const { return logit; }
};

// The largest key such that the logits with it or a larger one weigh at least target_of(total
// weight), which is between 1 and the total. Settles 11 bits of the answer per pass. The weights
// are integers, so the order of the atomic additions cannot change the result.
template <typename WeightOf, typename TargetOf, typename KeyOf = Identity>
__device__ float FindThreshold(const Logits& logits, WeightOf weight_of, TargetOf target_of,
                               KeyOf key_of = {}) {
  uint32_t* histogram = Histogram();
  __shared__ uint2 found;  // The bin, and the weight still missing when it is reached.

  // Keys are inverted, so that they count up from the largest.
  uint32_t prefix = 0;
  uint32_t settled = 0;
  uint32_t target = 0;
#pragma unroll 1
  for (int pass = 0; pass < 3; ++pass) {
    const int shift = pass == 2 ? 0 : 21 - 11 * pass;
    const uint32_t first_bin = 2 * threadIdx.x;
    histogram[first_bin] = 0;
    histogram[first_bin + 1] = 0;
    __syncthreads();
    logits.ForEach([&](int, float logit) {
      const uint32_t key = ~OrderedBits(key_of(logit));
      if ((key & settled) != prefix) return;
      const uint32_t weight = weight_of(logit);
      if (weight != 0) atomicAdd(&histogram[(key >> shift) % kBins], weight);
    });
    __syncthreads();

    const uint32_t first = histogram[first_bin];
    const uint32_t both = first + histogram[first_bin + 1];
    if (pass == 0) target = target_of(BlockReduce(both, Plus{}));
    const uint32_t before = BlockPrefixSum(both) - both;
    if (before < target && target <= before + both) {
      found = target <= before + first ? uint2{first_bin, target - before}
                                       : uint2{first_bin + 1, target - before - first};
    }
    __syncthreads();
    prefix |= found.x << shift;
    settled |= (kBins - 1) << shift;
    target = found.y;
  }
  return FromOrderedBits(~prefix);
}

}  // namespace baton::cuda
