// Keeps the fewest tokens, those whose surprise is closest to H, that hold typical_p.
#pragma once

#include <cmath>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct Typical {
  static constexpr std::string_view kName = "typical_p";

  void ForEachNumber(auto visit) { visit("typical_p", typical_p); }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    if (typical_p >= 1) return;
    const Softmax softmax = row.Normalize();
    const auto closeness = [=](float logit) {
      return 0 - fabsf(softmax.Logprob(logit) + softmax.entropy);
    };
    const float least = row.KeyAtMass(softmax, closeness, typical_p);
    row.DropIf([&](float logit) { return closeness(logit) < least; });
  }

  float typical_p = 1;
};

}  // namespace baton::samplers
