// All that crosses between the engine's thread and others: mail in, reports out. Thread-safe.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "baton/v1/worker.pb.h"
#include "worker/engine/engine.h"
#include "worker/engine/errand_port.h"
#include "worker/engine/handoff_table.h"
#include "worker/transfer/transfer_agent.h"

namespace baton {

// Where one session's reports go.
class ReportSink {
 public:
  explicit ReportSink(Engine::ReportCallback on_report) : on_report_(std::move(on_report)) {}

  // Does nothing after Close.
  void Send(v1::Report report);
  // Waits for a Send in progress.
  void Close();

 private:
  absl::Mutex mutex_;
  Engine::ReportCallback on_report_ ABSL_GUARDED_BY(mutex_);
};

struct SessionOpened {
  SessionId session = 0;
  std::shared_ptr<ReportSink> sink;
};

struct SessionMessage {
  SessionId session = 0;
  v1::RouterMessage message;
};

struct SessionClosed {
  SessionId session = 0;
};

// The device has run the oldest step in flight.
struct StepDone {};

struct DrainRequested {};

using Mail = std::variant<SessionOpened, SessionMessage, SessionClosed, StepDone, DrainRequested,
                          TransferEvent, MatcherMade, AdapterLoaded>;

class Inbox {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // Does nothing after Close.
  void Post(Mail mail);
  // All the mail so far, or nullopt after Close. Sleeps until there is some, or until the deadline.
  std::optional<std::vector<Mail>> Take(std::optional<Time> deadline);
  void Close();

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !mail_.empty(); }

  absl::Mutex mutex_;
  std::vector<Mail> mail_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// A session that posts its opening, its messages and its closing to `inbox`.
std::unique_ptr<EngineSession> ConnectSession(std::shared_ptr<Inbox> inbox, SessionId id,
                                              Engine::ReportCallback on_report);

}  // namespace baton
