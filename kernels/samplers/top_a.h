// Drops p < top_a * max(p)^2.
#pragma once

#include <cmath>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct TopA {
  static constexpr std::string_view kName = "top_a";

  void ForEachNumber(auto visit) { visit("top_a", top_a); }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    if (top_a == 0) return;
    const Softmax softmax = row.Normalize();
    row.DropLessLikely(softmax, logf(top_a) + 2 * softmax.Logprob(softmax.best));
  }

  float top_a = 0;
};

}  // namespace baton::samplers
