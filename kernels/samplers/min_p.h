// Drops p < min_p * max(p), with the min_p of the SampleParams.
#pragma once

#include <cmath>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct MinP {
  static constexpr std::string_view kName = "min_p";

  template <typename Team>
  BATON_HOST_DEVICE static void Run(Row<Team>& row) {
    const float min_p = row.params().min_p;
    if (min_p > 0) row.DropBelow(row.Best().score + logf(fminf(min_p, 1)));
  }
};

}  // namespace baton::samplers
