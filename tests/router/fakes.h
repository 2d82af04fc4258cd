// A worker that a test steps by hand, and an observer that it can wait on. Safe from any thread.
#pragma once

#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "router/observer.h"
#include "router/router.h"

namespace baton {

// Only a failing test waits this long.
inline constexpr absl::Duration kPatience = absl::Seconds(30);

template <typename T>
class Mailbox {
 public:
  void Put(T value) {
    const absl::MutexLock lock(mutex_);
    values_.push_back(std::move(value));
  }

  // Waits for the oldest value.
  T Take() {
    const absl::MutexLock lock(mutex_);
    const auto has_value = [this] { return !values_.empty(); };
    CHECK(mutex_.AwaitWithTimeout(absl::Condition(&has_value), kPatience)) << "nothing came";
    T value = std::move(values_.front());
    values_.pop_front();
    return value;
  }

  bool empty() const {
    const absl::MutexLock lock(mutex_);
    return values_.empty();
  }

 private:
  mutable absl::Mutex mutex_;
  std::deque<T> values_;
};

struct FakeWorker final : WorkerChannel {
  void Send(v1::RouterMessage message) override { messages.Put(std::move(message)); }
  void Refuse(const absl::Status& cause) override { refusals.Put(cause); }
  void Drop(const absl::Status& cause) override { drops.Put(cause); }

  WorkerId id = 0;
  Mailbox<v1::RouterMessage> messages;
  Mailbox<absl::Status> refusals;
  Mailbox<absl::Status> drops;
};

struct RecordingObserver final : Observer {
  struct Step {
    int generated_tokens = 0;
    std::vector<double> output_gaps;
  };
  struct End {
    std::string model;
    RequestStats stats;
  };

  void OnFirstToken(std::string_view, const FirstTokenStats& stats) override {
    first_tokens.Put(stats);
  }
  void OnStep(std::string_view, int generated_tokens, std::span<const double> gaps) override {
    steps.Put({generated_tokens, {gaps.begin(), gaps.end()}});
  }
  void OnRequestEnd(std::string_view model, const RequestStats& stats) override {
    ends.Put({std::string(model), stats});
  }
  void OnGauges(std::string_view, const ModelGauges& value) override { gauges.Put(value); }
  void OnFailover(std::string_view model) override { failovers.Put(std::string(model)); }
  void OnHandoff(std::string_view, const HandoffStats& stats) override { handoffs.Put(stats); }

  // Skips the values that came before.
  void AwaitGauges(const ModelGauges& expected) {
    while (gauges.Take() != expected) continue;
  }

  Mailbox<FirstTokenStats> first_tokens;
  Mailbox<Step> steps;
  Mailbox<End> ends;
  Mailbox<ModelGauges> gauges;
  Mailbox<std::string> failovers;
  Mailbox<HandoffStats> handoffs;
};

}  // namespace baton
