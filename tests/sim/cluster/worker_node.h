// One start of a worker: the engine's loop around the real scheduler and session table, with the
// fake model for a device.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "baton/v1/worker.pb.h"
#include "tests/sim/cluster/scenario.h"
#include "tests/sim/cluster/transport.h"
#include "tests/sim/cluster/world.h"
#include "tests/sim/model/fake_model.h"
#include "worker/engine/session_table.h"
#include "worker/scheduler/scheduler.h"

namespace baton::sim {

class WorkerNode {
 public:
  enum class Exit : uint8_t { kDrained, kCrashed, kPoisoned, kPowerLost };

  // The worker's end of a router's stream.
  struct Stream {
    std::function<void(v1::WorkerMessage)> send;
    Event end;
  };

  WorkerNode(World& world, Host host, const std::string& worker_id, const WorkerSpec& spec,
             Transport::Directory& directory, Event on_exit);

  Process& process() { return process_; }
  const std::string& worker_id() const { return hello_.worker_id(); }
  // Unset while it lives.
  std::optional<Exit> exit() const { return exit_; }

  // The system accepts a connection even for a frozen process. It must be alive.
  SessionId Accept(Stream stream);
  // These must be events of its process.
  void Receive(SessionId session, const v1::RouterMessage& message);
  void Close(SessionId session);

  void Sigterm();
  void SlowDownNextStep(Duration delay) { next_step_delay_ = delay; }
  // Does nothing if it has exited.
  void Die(Exit exit);

  bool draining() const { return sessions_.draining(); }
  // The bytes of each hash.
  std::set<std::string> CachedHashes() const;
  // Nothing may be left of any sequence or transfer.
  void RequireIdle();
  // Adds its counters to the world's, at the end of the run.
  void CountTotals();

 private:
  void OnTransferEvent(const TransferEvent& event);
  // The engine's loop: mail, Iterate, perhaps a wait for the device, Commit, EndIteration.
  void Post(Event mail);
  // One turn of the loop in worker/engine/engine.cc, in the same order.
  void Iterate();
  void Launch(const StepPlan& plan);
  void Commit(const std::vector<int32_t>& tokens);
  void Publish();

  World& world_;
  const WorkerSpec spec_;
  const v1::Hello hello_;
  const Event on_exit_;
  Process process_;
  std::optional<Exit> exit_;

  FakeDevice device_;
  TimePoint device_busy_until_;
  Duration next_step_delay_{};

  // Null if hand-off is off.
  std::unique_ptr<Transport> transport_;
  FakeDrafter drafter_;
  Scheduler scheduler_;
  SessionTable sessions_;
  Alarm lease_alarm_;
  std::vector<Event> inbox_;

  SessionId next_session_ = 1;
  std::map<SessionId, Stream> streams_;
};

}  // namespace baton::sim
