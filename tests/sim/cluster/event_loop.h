// Virtual time and seeded chance. One thread runs everything.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <utility>

#include "kernels/sampling_noise.h"

namespace baton::sim {

using std::chrono_literals::operator""s;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""us;

using Duration = std::chrono::steady_clock::duration;
using TimePoint = std::chrono::steady_clock::time_point;

// Unlike the standard distributions, gives the same numbers with every library.
class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  uint64_t Next() { return SplitMix(seed_, num_draws_++); }
  // Both ends are included.
  int Between(int min, int max) { return min + static_cast<int>(Next() % (max - min + 1)); }
  Duration Between(Duration min, Duration max) {
    return min + Duration(Next() % ((max - min).count() + 1));
  }
  // Like Between, but mostly near `min`.
  int Skewed(int min, int max) { return Between(min, Between(min, max)); }
  Duration Skewed(Duration min, Duration max) { return Between(min, Between(min, max)); }
  bool OneIn(int odds) { return Next() % odds == 0; }
  template <typename Range>
  auto& Pick(Range& range) {
    return *std::next(std::begin(range), Next() % std::size(range));
  }

 private:
  uint64_t seed_;
  uint64_t num_draws_ = 0;
};

using Event = std::function<void()>;

class EventLoop {
 public:
  TimePoint now() const { return now_; }

  // Events that are due together run in the order they were added.
  void At(TimePoint time, Event event) { events_.emplace(std::max(time, now_), std::move(event)); }
  void After(Duration delay, Event event) { At(now_ + delay, std::move(event)); }

  // Runs the earliest event. If there is none up to `limit`, moves to that time and returns false.
  bool RunNext(TimePoint limit) {
    if (events_.empty() || events_.begin()->first > limit) {
      now_ = limit;
      return false;
    }
    const auto next = events_.extract(events_.begin());
    now_ = next.key();
    next.mapped()();
    return true;
  }

 private:
  // Not the epoch, which code under test might take for "never".
  TimePoint now_ = TimePoint(std::chrono::hours(1));
  std::multimap<TimePoint, Event> events_;
};

}  // namespace baton::sim
