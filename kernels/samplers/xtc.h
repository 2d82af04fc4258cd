// Exclude top choices: with xtc_probability, drops all but the least likely of the tokens that have
// p >= xtc_threshold.
#pragma once

#include <cmath>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct Xtc {
  static constexpr std::string_view kName = "xtc";

  void ForEachNumber(auto visit) {
    visit("xtc_threshold", xtc_threshold);
    visit("xtc_probability", xtc_probability);
  }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    if (row.Uniform(Coin::kXtc) >= xtc_probability) return;
    const float floor = row.Normalize().LogitAt(logf(xtc_threshold));
    ScoredToken lowest;  // Negated.
    row.ForEach([&](int /*token*/, float logit) {
      if (logit >= floor) lowest.score = fmaxf(lowest.score, -logit);
    });
    const float ceiling = -row.team().Best(lowest).score;
    row.DropIf([&](float logit) { return logit > ceiling; });
  }

  float xtc_threshold = 0;
  float xtc_probability = 0;
};

}  // namespace baton::samplers
