// How the experts' products are divided among thread blocks. Pure.
#pragma once

#include <algorithm>
#include <bit>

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

}  // namespace baton::cuda
