// One model, on one device or as rank 0 of a group: takes sequences from routers, and reports their
// tokens step by step.
//
// Every method is safe from any thread, and none waits for a step. The engine's own thread runs
// the scheduler and the device, and sleeps when there is no work.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "worker/engine/engine_options.h"

namespace baton {

class Backend;
class RankGroup;

struct EngineStats {
  int num_running = 0;
  int num_waiting = 0;
  // Blocks that sequences, steps or hand-offs hold. Cached blocks that nothing holds are not
  // counted.
  int num_used_blocks = 0;
  int num_blocks = 0;
  // Of the host tier, all of which is cache.
  int num_used_host_blocks = 0;
  int num_host_blocks = 0;
  // Leases, and sends in progress.
  int num_handoffs = 0;
  bool draining = false;
  // All that this process holds on its device.
  size_t device_memory_bytes = 0;

  // Totals since the start. A sequence adds its prompt once, when it is first scheduled; one that
  // arrives with output does not, since its prompt was counted where it began.
  int64_t prompt_tokens = 0;
  int64_t generation_tokens = 0;
  int64_t prefix_cache_queries = 0;  // In tokens, like the hits.
  int64_t prefix_cache_hits = 0;
  int64_t preemptions = 0;
  int64_t steps = 0;
  // Tokens computed other than by decoding, each time that they are.
  int64_t prefill_tokens = 0;
  // To and from other workers.
  int64_t blocks_sent = 0;
  int64_t blocks_received = 0;
  int64_t fetches_failed = 0;
  double fetch_seconds = 0;  // Spent receiving, summed over fetches.
  // To and from the host tier.
  int64_t blocks_spilled = 0;
  int64_t blocks_restored = 0;
  // Of speculative decoding.
  int64_t drafts = 0;
  int64_t draft_tokens = 0;
  std::vector<int64_t> accepted_by_position;  // In the draft. Empty if speculation is off.
};

enum class DrainState : uint8_t {
  kServing,
  // Reports ask the routers to move the sequences away. Submits are still served.
  kDraining,
  // Since the drain began, there has been a moment with no sequence and no send in progress.
  kDrained,
};

// One router's stream. Its sequence ids mean nothing to other sessions.
class EngineSession {
 public:
  // Cancels the session's sequences and leases. Once it returns, the report callback is not running
  // and is never called again. So it must not run inside that callback, nor under a lock that the
  // callback takes.
  virtual ~EngineSession() = default;

  // Messages are applied in order. A bad Submit ends alone, with a SequenceError.
  virtual void Post(v1::RouterMessage message) = 0;
};

class Engine {
 public:
  // Called on the engine's thread, so it must not block: once when the session opens, then after
  // each step that has output for the session, and whenever there is other news.
  using ReportCallback = absl::AnyInvocable<void(v1::Report)>;
  // Must not block, nor call WatchDrain.
  using DrainCallback = absl::AnyInvocable<void(DrainState)>;

  // Loads the model, sizes the KV cache and warms up; the engine is then ready. An error names the
  // file or the flag at fault.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const EngineOptions& options);
  // The same on a given back end, whatever the options say of the device.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const EngineOptions& options,
                                                        std::unique_ptr<Backend> backend);
  // The same as rank 0 of `group`, whose other ranks are creating their Followers. The engine ends
  // the group when it fails or is destroyed.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const EngineOptions& options,
                                                        std::unique_ptr<Backend> backend,
                                                        std::shared_ptr<RankGroup> group);

  // Waits for the steps in flight and drops all sequences. Sessions may outlive the engine; they
  // then hear nothing more.
  virtual ~Engine() = default;

  virtual const v1::Hello& hello() const = 0;
  virtual std::unique_ptr<EngineSession> OpenSession(ReportCallback on_report) = 0;
  // As of the last step, or the last message if that came later.
  virtual EngineStats stats() const = 0;

  // Begins to drain, as RouterMessage.drain does. It cannot be undone; repeating it does nothing.
  virtual void Drain() = 0;
  // Replaces the callback, which hears kDraining and then kDrained, once each: on the engine's
  // thread, or inside this call for those that are past. Null ends the calls.
  virtual void WatchDrain(DrainCallback on_change) = 0;

  // For how long the engine's thread has been at its present step; zero if it is asleep. Time for
  // which the process was stopped hardly counts. At --step-timeout the process ends.
  virtual std::chrono::nanoseconds step_age() const = 0;
};

}  // namespace baton
