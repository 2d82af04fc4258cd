// The random numbers behind sampling, for host and device code alike.
//
// They are a pure function of (seed, choice, position, token), so a sequence has no generator state
// to move between workers, and its draws do not depend on its batch. Changing anything here changes
// what every seed produces.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#ifdef __CUDACC__
#define BATON_HOST_DEVICE __host__ __device__
#else
#define BATON_HOST_DEVICE
#endif

namespace baton {

// One step of SplitMix64 (Steele, Lea and Flood, 2014): the `index`-th number of stream `key`.
BATON_HOST_DEVICE constexpr uint64_t SplitMix(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// SampleParams::seed for one choice of a request.
constexpr uint64_t ChoiceSeed(uint64_t request_seed, int choice) {
  return SplitMix(SplitMix(request_seed, 0), choice);
}

// The key of one draw.
BATON_HOST_DEVICE constexpr uint64_t DrawKey(uint64_t seed, int position) {
  return SplitMix(seed, position);
}

// GumbelNoise stays inside these bounds. So a token more than their difference below the best
// logit can never be drawn, and need not be given noise.
inline constexpr float kMinGumbelNoise = -3.0F;
inline constexpr float kMaxGumbelNoise = 23.0F;

// A standard Gumbel variate. Large noise comes from a small `uniform`, where a float is dense, so
// tokens as unlikely as 1e-9 are still drawn at their true rate.
BATON_HOST_DEVICE inline float GumbelNoise(uint64_t draw_key, int token) {
  const auto bits = static_cast<uint32_t>(SplitMix(draw_key, token) >> 32);
  const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 0x1.fffffep-1F);
  return -logf(-log1pf(-uniform));
}

// An upper bound of GumbelNoise that takes no logarithm: the noise is at most -log(uniform), and
// each leading zero of the random bits halves `uniform`.
BATON_HOST_DEVICE inline float NoiseBound(uint64_t draw_key, int token) {
  constexpr float kRoundingMargin = 1e-3F;
#ifdef __CUDA_ARCH__
  const int zeros = __clzll(SplitMix(draw_key, token));
#else
  const int zeros = std::countl_zero(SplitMix(draw_key, token));
#endif
  return static_cast<float>(zeros + 1) * std::numbers::ln2_v<float> + kRoundingMargin;
}

}  // namespace baton
