// The end of the chain: draws one of the tokens that the stages have kept.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "kernels/samplers/row.h"
#include "kernels/sampling_noise.h"

namespace baton::samplers {

struct Draw {
  void ForEachNumber(auto visit) {
    visit("skew", skew);
    visit("mirostat_tau", mirostat_tau);
    visit("mirostat_eta", mirostat_eta);
  }

  // Mirostat drops tokens whose surprise is over mu bits, and moves mu by that of the token drawn.
  template <typename Team>
  BATON_HOST_DEVICE int Choose(Row<Team>& row, float& mu) const {
    if (!mirostat) return DrawSkewed(row);
    constexpr float kNatsPerBit = std::numbers::ln2_v<float>;
    const Softmax softmax = row.Normalize();
    row.DropLessLikely(softmax, -mu * kNatsPerBit);
    const int token = DrawSkewed(row);
    const float surprise = -softmax.Logprob(row[token]) / kNatsPerBit;
    mu = Finite(mu - mirostat_eta * (surprise - mirostat_tau));
    return token;
  }

  float skew = 0;
  bool mirostat = false;
  float mirostat_tau = 0;
  float mirostat_eta = 0;

 private:
  // With skew, the mass up to each token, in falling order, is raised to the power exp(skew). So
  // the draw is the token at which the plain mass reaches that root of a uniform number.
  template <typename Team>
  BATON_HOST_DEVICE int DrawSkewed(Row<Team>& row) const {
    if (skew > 0) {
      const float drawn = row.LogitAtMass(pow(row.Uniform(Coin::kSkew), exp(-double{skew})));
      row.DropIf([&](float logit) { return logit != drawn; });
    }
    const float best = row.Best().score;
    const uint64_t draw_key = DrawKey(row.params().seed, row.params().position);
    ScoredToken winner;
    row.ForEach([&](int token, float logit) {
      if (logit - best + NoiseBound(draw_key, token) <= winner.score) return;
      const float score = logit - best + GumbelNoise(draw_key, token);
      if (score > winner.score) winner = {score, token};
    });
    return row.team().Best(winner).token;
  }
};

}  // namespace baton::samplers
