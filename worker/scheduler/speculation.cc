#include "worker/scheduler/speculation.h"

#include <algorithm>
#include <cmath>

namespace baton {
namespace {

// Text changes between quoting and inventing within tens of tokens.
constexpr double kFadingPerToken = 0.96;
constexpr int kUselessDraftsForgiven = 2;
constexpr int kMaxPauseDoublings = 6;

}  // namespace

double DraftRecord::Chance(int length) const {
  const int doublings = num_useless_in_a_row_ - kUselessDraftsForgiven;
  if (doublings > 0 && length - length_ < 1 << std::min(doublings, kMaxPauseDoublings)) return 0;
  const double fading = Fading(length);
  return (accepted_ * fading + kInitialChance) / ((accepted_ + rejected_) * fading + 1);
}

void DraftRecord::Add(int length, int num_drafted, int num_accepted) {
  const double fading = Fading(length);
  accepted_ = accepted_ * fading + num_accepted;
  rejected_ = rejected_ * fading + (num_accepted < num_drafted ? 1 : 0);
  length_ = length;
  num_useless_in_a_row_ = num_accepted == 0 ? num_useless_in_a_row_ + 1 : 0;
}

double DraftRecord::Fading(int length) const { return std::pow(kFadingPerToken, length - length_); }

int WorthwhileLength(double chance, double break_even, int limit) {
  int length = 0;
  double survival = chance;
  while (length < limit && survival >= break_even) {
    ++length;
    survival *= chance;
  }
  return length;
}

double ExpectedProfit(double chance, double break_even, int length) {
  double profit = 0;
  double survival = 1;
  for (int index = 0; index < length; ++index) {
    survival *= chance;
    profit += survival - break_even;
  }
  return profit;
}

}  // namespace baton
