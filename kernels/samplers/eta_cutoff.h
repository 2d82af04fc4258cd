// Drops p < min(eta, sqrt(eta) * exp(-H)).
#pragma once

#include <cmath>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct EtaCutoff {
  static constexpr std::string_view kName = "eta_cutoff";

  void ForEachNumber(auto visit) { visit("eta_cutoff", eta_cutoff); }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    if (eta_cutoff == 0) return;
    const Softmax softmax = row.Normalize();
    const float log_eta = logf(eta_cutoff);
    row.DropLessLikely(softmax, fminf(log_eta, log_eta / 2 - softmax.entropy));
  }

  float eta_cutoff = 0;
};

}  // namespace baton::samplers
