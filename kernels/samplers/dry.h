// Don't repeat yourself: a token that would extend a repeat of the last L tokens loses multiplier *
// base^(L - allowed). A breaker is in no repeat, and loses nothing.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "kernels/samplers/row.h"

namespace baton::samplers {

struct Dry {
  static constexpr std::string_view kName = "dry";
  static constexpr int kLongestMatch = 100;

  void ForEachNumber(auto visit) {
    visit("dry_multiplier", dry_multiplier);
    visit("dry_base", dry_base);
    visit("dry_allowed_length", dry_allowed_length);
    visit("dry_range", dry_range);
  }

  template <typename Team>
  BATON_HOST_DEVICE void Run(Row<Team>& row) const {
    if (dry_multiplier == 0) return;
    const int end = row.params().position;
    const int first = dry_range > 0 && dry_range < end ? end - dry_range : 0;
    const auto is_breaker = [&](int token) {
      return breakers_start != kNoTokenSet && row.IsIn(breakers_start, token);
    };
    const auto tally = [&](int index, int* longest) {
      if (index <= first || is_breaker(row.TokenAt(index))) return;
      const int limit = index - first < kLongestMatch ? index - first : kLongestMatch;
      const int length = row.MatchLength(index, limit, is_breaker);
      if (length >= dry_allowed_length) row.team().Raise(longest, length);
    };
    row.ForEachTallied(tally, [&](float& logit, int length) {
      logit = Finite(logit - dry_multiplier * powf(dry_base, length - dry_allowed_length));
    });
  }

  float dry_multiplier = 0;
  float dry_base = 1;
  int32_t dry_allowed_length = 0;
  int32_t dry_range = 0;
  int32_t breakers_start = kNoTokenSet;  // In ChainArgs::token_sets.
};

}  // namespace baton::samplers
