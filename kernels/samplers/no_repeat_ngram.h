// Drops the tokens that would repeat an n-gram of the sequence, unless that is all of them.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct NoRepeatNgram {
  static constexpr std::string_view kName = "no_repeat_ngram";

  void ForEachNumber(auto visit) { visit("no_repeat_ngram_size", no_repeat_ngram_size); }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    const int length = no_repeat_ngram_size - 1;
    if (length < 0) return;
    const auto never = [](int /*token*/) { return false; };
    const auto tally = [&](int index, int* banned) {
      if (index < length || row.MatchLength(index, length, never) < length) return;
      row.team().Raise(banned, 1);
    };
    int num_banned = 0;
    row.ForEachTallied(tally, [&](float& /*logit*/, int /*banned*/) { ++num_banned; });
    if (row.team().Sum(num_banned) == row.NumKept()) return;
    row.ForEachTallied(tally, [](float& logit, int /*banned*/) { logit = -INFINITY; });
  }

  int32_t no_repeat_ngram_size = 0;
};

}  // namespace baton::samplers
