// How the experts' products are divided among thread blocks. Pure.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cuda/quantized/tile.h"
#include "kernels/tensor.h"

namespace baton::cuda {

inline constexpr int kMinBunchRoutes = 8;
inline constexpr int kMaxBunchRoutes = 64;

struct ExpertPlan {
  int num_routes = 0;
  bool is_grouped = false;
  int bunch_routes = 0;  // The most that a bunch has; a power of two.
  int max_bunches = 0;
};

constexpr ExpertPlan PlanExperts(int num_tokens, int top_k, int num_experts, int num_held) {
  const int num_routes = num_tokens * top_k;
  // So few routes seldom meet, and L2 serves those that do.
  if (num_tokens == 1 || 4 * num_routes <= num_experts) {
    return {num_routes, false, kMinBunchRoutes, num_routes};
  }
  // With room for twice the mean, nearly every expert's weights are read once.
  const int wanted = std::min(num_tokens, CeilDiv(2 * num_routes, num_experts));
  const int bunch_routes =
      std::clamp<int>(std::bit_ceil<unsigned>(wanted), kMinBunchRoutes, kMaxBunchRoutes);
  return {num_routes, true, bunch_routes,
          std::min(num_routes, num_held + num_routes / bunch_routes)};
}

inline constexpr int kMaxExpertStages = 8;
// Floats from one route's sums to the next. The padding spreads a warp's stores over all banks.
inline constexpr int kExpertSumsStride = kBandRows + 4;

// A block's shared memory: a ring whose stages are 128 columns of its inputs and then of its band.
struct ExpertRing {
  int input_bytes = 0;
  int stage_bytes = 0;
  int num_stages = 0;
  int shared_bytes = 0;
};

constexpr ExpertRing PlanExpertRing(int bunch_routes, TileShape shape, int cols) {
  // Three blocks share a Hopper SM.
  constexpr int kRoom = 74 << 10;
  const int input_bytes = bunch_routes * kTileCols * 2;
  const int stage_bytes = input_bytes + RoundUp(kBandTiles * shape.bytes(), 128);
  const int num_stages =
      std::min({kRoom / stage_bytes, CeilDiv(cols, kTileCols) + 1, kMaxExpertStages});
  const int sums_bytes = 2 * bunch_routes * kExpertSumsStride * static_cast<int>(sizeof(float));
  return {input_bytes, stage_bytes, num_stages, std::max(num_stages * stage_bytes, sums_bytes)};
}

}  // namespace baton::cuda
