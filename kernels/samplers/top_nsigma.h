// Drops the logits that are more than nsigma standard deviations below the best.
#pragma once

#include <cmath>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct TopNSigma {
  static constexpr std::string_view kName = "top_nsigma";

  void ForEachNumber(auto visit) { visit("nsigma", nsigma); }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    if (nsigma == 0) return;
    const double count = row.NumKept();
    if (count < 2) return;
    const double mean = row.SumOf([](double logit) { return logit; }) / count;
    const double squares = row.SumOf([&](double logit) { return (logit - mean) * (logit - mean); });
    const double floor = row.Best().score - nsigma * sqrt(squares / (count - 1));
    row.DropIf([&](float logit) { return logit < floor; });
  }

  float nsigma = 0;
};

}  // namespace baton::samplers
