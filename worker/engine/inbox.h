// All that crosses between the engine's thread and others: mail in, reports out. Thread-safe.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "baton/v1/worker.pb.h"
#include "worker/engine/engine.h"

namespace baton {

// Where one session's reports go. Its address is the session's identity.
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

// A session's first mail opens it.
struct Mail {
  std::shared_ptr<ReportSink> sender;
  v1::RouterMessage message;
  bool closes_session = false;
  std::chrono::steady_clock::time_point posted = std::chrono::steady_clock::now();
};

class Inbox {
 public:
  // Does nothing after Close.
  void Post(Mail mail);
  // All the mail so far, or nullopt after Close. With `wait`, sleeps until there is some.
  std::optional<std::vector<Mail>> Take(bool wait);
  void Close();

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !mail_.empty(); }

  absl::Mutex mutex_;
  std::vector<Mail> mail_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// A session that posts its opening, its messages and its closing to `inbox`.
std::unique_ptr<EngineSession> ConnectSession(std::shared_ptr<Inbox> inbox,
                                              Engine::ReportCallback on_report);

}  // namespace baton
