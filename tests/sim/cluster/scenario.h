// What a seed decides before the run begins: the cluster, its requests and its faults. Plain data.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "baton/v1/worker.pb.h"
#include "router/dispatch/dispatch_options.h"
#include "tests/sim/cluster/event_loop.h"
#include "tests/sim/model/fake_model.h"
#include "worker/scheduler/scheduler.h"

namespace baton::sim {

inline constexpr char kModelName[] = "fake";
// A worker dies of any step of a sequence whose prompt ends in it.
inline constexpr int32_t kPoisonToken = kFakeVocabSize;

struct WorkerSpec {
  SchedulerConfig scheduler;
  int max_model_len = 0;
  v1::Role role = v1::ROLE_UNSPECIFIED;
  v1::KvIdentity identity;
  // 0 if it has no KV transport.
  int staging_blocks = 0;
  // For a transfer to make progress, and for fetched blocks to wait for their sequence.
  Duration handoff_timeout{};
  // The least that a step takes.
  Duration step_time{};
  // The most that it takes to copy a chunk into or out of the staging buffer.
  Duration copy_time{};
  // Flips a bit in every block that it receives, which the simulator must notice.
  bool sabotaged = false;
};

struct ChoiceSpec {
  // From a plain computation.
  std::vector<int32_t> output;
  v1::FinishReason finish_reason = v1::FINISH_REASON_UNSPECIFIED;
  // The router ends the choice after this many tokens, as it does for a stop string.
  std::optional<int> stop_after;
};

struct RequestSpec {
  Duration arrival{};
  int router = 0;
  // Its sampler's seed is its index in the scenario, which tells whose a Submit is.
  v1::Submit submit;
  std::string caller;
  std::vector<ChoiceSpec> choices;
  // The client leaves this long after it arrived.
  std::optional<Duration> patience;
};

enum class FaultKind : uint8_t {
  kCrash,      // The worker's streams end at once.
  kPowerLoss,  // They fall silent, and what was under way is lost.
  kFreeze,
  kSlowStep,  // No fault of the worker's: routers must leave it alone.
  kSigterm,
  kDrainByRouter,
  kCutFromRouter,
  kCutFromPeer,
  kDisturbTransfers,
  kRouterRestart,
};

// In the same order.
inline constexpr std::array kFaultNames = {"crash",
                                           "power loss",
                                           "freeze",
                                           "slow step",
                                           "SIGTERM",
                                           "drain by a router",
                                           "cut from a router",
                                           "cut from a peer",
                                           "lossy transfers",
                                           "router restart"};

struct Fault {
  Duration time{};
  FaultKind kind = FaultKind::kCrash;
  Duration duration{};
  // Whichever of these it concerns.
  int worker = 0;
  int peer = 0;
  int router = 0;
};

struct Scenario {
  std::vector<WorkerSpec> workers;
  int num_routers = 1;
  DispatchOptions dispatch;
  // Between two hosts. A round trip stays well within dispatch.worker_timeout.
  Duration max_latency{};
  // Every arrival is within this time of the start.
  Duration busy_time{};
  std::vector<RequestSpec> requests;
  std::vector<Fault> faults;
  // One for each router, sent when all else is over. They must succeed.
  std::vector<RequestSpec> last_requests;
};

Scenario DrawScenario(uint64_t seed);

}  // namespace baton::sim
