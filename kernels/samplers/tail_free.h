// The bend at rank r is |p[r] - 2 p[r + 1] + p[r + 2]|, over the whole vocabulary in falling order.
// Keeps the ranks up to the first at which the bends so far exceed tfs of them all.
#pragma once

#include <cmath>
#include <span>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct TailFree {
  static constexpr std::string_view kName = "tfs";

  void ForEachNumber(auto visit) { visit("tfs", tfs); }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    if (tfs >= 1) return;
    const std::span<const float> sorted = row.Sorted();
    Team& team = row.team();
    const int num_kept = static_cast<int>(sorted.size());
    const int num_bends = num_kept < row.size() - 2 ? num_kept : row.size() - 2;
    const int per_thread = (num_bends + team.size() - 1) / team.size();
    const int first = team.rank() * per_thread;
    // In double, or rounding would add more than the bends of a long tail.
    const auto weight = [&](int rank) {
      return rank < num_kept ? exp(double{sorted[rank]} - sorted[0]) : 0;
    };
    const auto for_each_bend = [&](auto body) {
      double here = weight(first);
      double next = weight(first + 1);
      for (int rank = first; rank < first + per_thread && rank < num_bends; ++rank) {
        const double after = weight(rank + 2);
        body(rank, fabs(here - 2 * next + after));
        here = next;
        next = after;
      }
    };

    double own = 0;
    for_each_bend([&](int /*rank*/, double bend) { own += bend; });
    const double limit = tfs * team.Sum(own);
    double so_far = team.SumBefore(own);
    ScoredToken last;
    for_each_bend([&](int rank, double bend) {
      so_far += bend;
      if (so_far > limit) last.score = fmaxf(last.score, sorted[rank]);
    });
    row.DropBelow(team.Best(last).score);
  }

  float tfs = 1;
};

}  // namespace baton::samplers
