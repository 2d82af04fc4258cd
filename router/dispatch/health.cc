#include "router/dispatch/health.h"

#include "absl/log/check.h"

namespace baton::dispatch {
namespace {

constexpr int kPeriodsPerTimeout = 5;

}  // namespace

Health::Health(Duration timeout) : period_(timeout / kPeriodsPerTimeout) {
  CHECK(period_ > Duration::zero());
}

void Health::Hear(WorkerId id, TimePoint now) { StartPeriod(id, 0, now); }

void Health::Remove(WorkerId id) {
  const auto node = silences_.extract(id);
  if (!node.empty()) period_ends_.erase({node.mapped().period_end, id});
}

Health::Findings Health::Check(TimePoint now) {
  Findings findings;
  while (!period_ends_.empty() && period_ends_.begin()->first <= now) {
    const WorkerId id = period_ends_.begin()->second;
    const int num_periods = silences_.at(id).num_periods + 1;
    if (num_periods == kPeriodsPerTimeout) {
      findings.dead.push_back(id);
      Remove(id);
      continue;
    }
    if (num_periods == 1) findings.quiet.push_back(id);
    StartPeriod(id, num_periods, now);
  }
  return findings;
}

std::optional<TimePoint> Health::next_deadline() const {
  if (period_ends_.empty()) return std::nullopt;
  return period_ends_.begin()->first;
}

void Health::StartPeriod(WorkerId id, int num_periods, TimePoint now) {
  Silence& silence = silences_[id];
  period_ends_.erase({silence.period_end, id});
  silence = {num_periods, now + period_};
  period_ends_.emplace(silence.period_end, id);
}

}  // namespace baton::dispatch
