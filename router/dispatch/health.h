// Finds the workers that have gone silent.
//
// Silence is counted in periods of a fifth of the timeout, and one Check counts at most one. So a
// pause of the router itself, however long, costs a worker one period and not its life.
//
// Pure, and private to this folder.
#pragma once

#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "router/dispatch/decisions.h"

namespace baton::dispatch {

class Health {
 public:
  struct Findings {
    // Silent for one period.
    std::vector<WorkerId> quiet;
    // Silent for all of them, and now forgotten.
    std::vector<WorkerId> dead;
  };

  explicit Health(Duration timeout);

  // Any message is a sign of life. The first call adds the worker.
  void Hear(WorkerId id, TimePoint now);
  // Does nothing for an unknown worker.
  void Remove(WorkerId id);
  Findings Check(TimePoint now);
  std::optional<TimePoint> next_deadline() const;

 private:
  struct Silence {
    int num_periods = 0;
    TimePoint period_end;
  };

  void StartPeriod(WorkerId id, int num_periods, TimePoint now);

  Duration period_;
  absl::flat_hash_map<WorkerId, Silence> silences_;
  std::set<std::pair<TimePoint, WorkerId>> period_ends_;
};

}  // namespace baton::dispatch
