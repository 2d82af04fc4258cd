// Smoothing with factor f and curve c: at a distance d below the best, the logit becomes
// best - f (3 - c) / 2 d^2 - f (c - 1) / 2 d^3.
#pragma once

#include <cmath>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct Quadratic {
  static constexpr std::string_view kName = "quadratic";

  void ForEachNumber(auto visit) {
    visit("smoothing_factor", smoothing_factor);
    visit("smoothing_curve", smoothing_curve);
  }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    if (smoothing_factor == 0) return;
    const double square = smoothing_factor * (3.0 - smoothing_curve) / 2;
    const double cube = smoothing_factor * (smoothing_curve - 1.0) / 2;
    const double best = row.Best().score;
    row.Transform([&](int /*token*/, float logit) {
      const double distance = best - logit;
      const double smoothed = best - distance * distance * (square + cube * distance);
      return static_cast<float>(fmax(fmin(smoothed, +kLargestLogit), -kLargestLogit));
    });
  }

  float smoothing_factor = 0;
  float smoothing_curve = 1;
};

}  // namespace baton::samplers
