// Divides by the temperature of the SampleParams, of which 0 keeps only the best token; or by a
// dynamic one, min + (max - min) * (H / log(number of tokens))^exponent.
#pragma once

#include <cmath>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct Temperature {
  static constexpr std::string_view kName = "temperature";
  static constexpr float kLeastDynamic = 2e-5F;

  void ForEachNumber(auto visit) {
    visit("dynatemp_min", dynatemp_min);
    visit("dynatemp_max", dynatemp_max);
    visit("dynatemp_exponent", dynatemp_exponent);
  }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    float temperature = row.params().temperature;
    if (temperature == 0) {
      const int best = row.Best().token;
      return row.Transform(
          [&](int token, float logit) { return token == best ? logit : -INFINITY; });
    }
    if (dynatemp_max > 0) {
      const float most_entropy = logf(row.NumKept());
      if (most_entropy == 0) return;
      const float flatness = fminf(row.Normalize().entropy / most_entropy, 1);
      const float range = dynatemp_max - dynatemp_min;
      temperature = fmaxf(dynatemp_min + range * powf(flatness, dynatemp_exponent), kLeastDynamic);
    }
    if (temperature == 1) return;
    row.Transform([&](int /*token*/, float logit) { return Finite(logit / temperature); });
  }

  float dynatemp_min = 0;
  float dynatemp_max = 0;
  float dynatemp_exponent = 1;
};

}  // namespace baton::samplers
