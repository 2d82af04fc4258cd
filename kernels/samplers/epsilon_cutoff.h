// Drops p < epsilon.
#pragma once

#include <cmath>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct EpsilonCutoff {
  static constexpr std::string_view kName = "epsilon_cutoff";

  void ForEachNumber(auto visit) { visit("epsilon_cutoff", epsilon_cutoff); }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    if (epsilon_cutoff > 0) row.DropLessLikely(row.Normalize(), logf(epsilon_cutoff));
  }

  float epsilon_cutoff = 0;
};

}  // namespace baton::samplers
