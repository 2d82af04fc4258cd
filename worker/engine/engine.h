// One model on one device: takes sequences from routers, and reports their tokens step by step.
//
// Every method is safe from any thread, and none waits for a step. The engine's own thread runs
// the scheduler and the device, and sleeps when there is no work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "worker/engine/engine_options.h"

namespace baton {

class Backend;

struct EngineStats {
  int num_running = 0;
  int num_waiting = 0;
  // Blocks that sequences or steps hold. Cached blocks that nothing holds are not counted.
  int num_used_blocks = 0;
  int num_blocks = 0;
  // All that this process holds on the device.
  size_t device_memory_bytes = 0;

  // Totals since the start. A sequence adds its prompt once, when it is first scheduled.
  int64_t prompt_tokens = 0;
  int64_t generation_tokens = 0;
  int64_t prefix_cache_queries = 0;  // In tokens, like the hits.
  int64_t prefix_cache_hits = 0;
  int64_t preemptions = 0;
  int64_t steps = 0;
};

// One router's stream. Its sequence ids mean nothing to other sessions.
class EngineSession {
 public:
  // Cancels the session's sequences. Once it returns, the report callback is not running and is
  // never called again. So it must not run inside that callback, nor under a lock that the
  // callback takes.
  virtual ~EngineSession() = default;

  // Messages are applied in order. A bad Submit ends alone, with a SequenceError.
  virtual void Post(v1::RouterMessage message) = 0;
};

class Engine {
 public:
  // Called on the engine's thread, so it must not block: once when the session opens, then after
  // each step that has output for the session, and whenever the load has changed.
  using ReportCallback = absl::AnyInvocable<void(v1::Report)>;

  // Loads the model, sizes the KV cache and warms up; the engine is then ready. An error names the
  // file or the flag at fault.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const EngineOptions& options);
  // The same on a given back end, whatever the options say of the device.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const EngineOptions& options,
                                                        std::unique_ptr<Backend> backend);

  // Waits for the steps in flight and drops all sequences. Sessions may outlive the engine; they
  // then hear nothing more.
  virtual ~Engine() = default;

  virtual const v1::Hello& hello() const = 0;
  virtual std::unique_ptr<EngineSession> OpenSession(ReportCallback on_report) = 0;
  // As of the last step, or the last message if that came later.
  virtual EngineStats stats() const = 0;
};

}  // namespace baton
