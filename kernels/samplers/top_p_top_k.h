// Keeps the top_k best of the SampleParams, and of those the fewest whose mass reaches top_p.
#pragma once

#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct TopPTopK {
  static constexpr std::string_view kName = "top_p_top_k";

  template <typename Team>
  BATON_HOST_DEVICE static void Run(Row<Team>& row) {
    const SampleParams& params = row.params();
    if (params.top_k > 0 && params.top_k < row.NumKept())
      row.DropBelow(row.KthLargest(params.top_k));
    if (params.top_p < 1) row.DropBelow(row.LogitAtMass(params.top_p));
  }
};

}  // namespace baton::samplers
