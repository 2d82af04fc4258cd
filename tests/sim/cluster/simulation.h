// Runs a scenario in virtual time: the real dispatcher, scheduler, session table and hand-off
// protocol, with fake models, a fake network and injected faults.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "tests/sim/cluster/scenario.h"
#include "tests/sim/cluster/world.h"

namespace baton::sim {

// `seed` decides the timing and the losses. The same arguments give the same outcome. A component
// that finds its own invariants broken aborts the process.
Outcome Simulate(const Scenario& scenario, uint64_t seed,
                 std::function<void(std::string_view)> log = nullptr);

}  // namespace baton::sim
