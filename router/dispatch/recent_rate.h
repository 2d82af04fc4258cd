// How fast something can go, judged from its last few minutes. Pure.
//
// It is the best sample rather than the mean, since queueing and connecting only ever slow one
// down. Old samples are forgotten, so that what was given up as too slow is tried again.
#pragma once

#include <algorithm>
#include <chrono>

#include "router/dispatch/decisions.h"

namespace baton::dispatch {

class RecentRate {
 public:
  static constexpr std::chrono::minutes kMemory{5};
  static constexpr int kMinSamples = 3;

  void Add(double amount, double seconds, TimePoint now) {
    if (!(seconds > 0)) return;
    if (now >= expiry_) {
      *this = {};
      expiry_ = now + kMemory;
    }
    best_ = std::max(best_, amount / seconds);
    ++num_samples_;
  }

  // 0 if too little is known.
  double PerSecond(TimePoint now) const {
    return now < expiry_ && num_samples_ >= kMinSamples ? best_ : 0;
  }

 private:
  TimePoint expiry_ = TimePoint::min();
  double best_ = 0;
  int num_samples_ = 0;
};

}  // namespace baton::dispatch
