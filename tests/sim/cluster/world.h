// What the simulated processes share: time, chance, the network between their hosts, and the record
// of the run. Nothing is destroyed before the run ends, so events may hold plain pointers.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/message.h"
#include "google/protobuf/text_format.h"
#include "kernels/sampling_noise.h"
#include "tests/sim/cluster/event_loop.h"

namespace baton::sim {

// How often each thing worth noting happened.
using Counts = std::map<std::string, int64_t, std::less<>>;

struct Outcome {
  // The first rule that was broken; empty if none was.
  std::string violation;
  // A digest of every message, and of when it was sent.
  uint64_t trace = 0;
  Counts counts;
};

// A place for one process at a time.
using Host = int;

class World {
 public:
  // `log`, if there is one, is given a line for each message and fault.
  World(uint64_t seed, Duration max_latency, std::function<void(std::string_view)> log)
      : random_(seed), max_latency_(max_latency), log_(std::move(log)) {}

  EventLoop& loop() { return loop_; }
  TimePoint now() const { return loop_.now(); }
  Random& random() { return random_; }

  // As under TCP, what is sent over a link that is cut arrives once it is mended.
  void Cut(Host a, Host b, Duration duration) {
    TimePoint& until = cuts_[std::minmax(a, b)];
    until = std::max(until, now() + duration);
  }
  TimePoint cut_until(Host a, Host b) const {
    const auto found = cuts_.find(std::minmax(a, b));
    return found == cuts_.end() ? TimePoint() : found->second;
  }
  // When something that is sent now arrives. `a` may be `b`, between two threads.
  TimePoint Arrival(Host a, Host b) {
    return std::max(now(), cut_until(a, b)) + random_.Skewed(10us, a == b ? 300us : max_latency_);
  }

  // Until then, the KV transport loses, delays and so reorders what it carries.
  void DisturbTransfers(Duration duration) {
    disturbed_until_ = std::max(disturbed_until_, now() + duration);
  }
  bool transfers_disturbed() const { return now() < disturbed_until_; }

  void Count(std::string_view name, int64_t amount = 1) {
    outcome_.counts[std::string(name)] += amount;
  }

  void Trace(Host host, std::string_view what, std::string_view bytes = {}) {
    Digest(host, bytes);
    if (log_) Log(host, what);
  }
  void Trace(Host host, std::string_view what, const google::protobuf::Message& message) {
    Digest(host, message.SerializeAsString());
    if (!log_) return;
    google::protobuf::TextFormat::Printer printer;
    printer.SetSingleLineMode(true);
    std::string text;
    if (printer.PrintToString(message, &text)) Log(host, absl::StrCat(what, ": ", text));
  }

  // The run stops after the event in which this first fails.
  template <typename... Words>
  bool Require(bool condition, const Words&... violation) {
    if (!condition && ok()) outcome_.violation = absl::StrCat(Clock(), ": ", violation...);
    return condition;
  }
  bool ok() const { return outcome_.violation.empty(); }
  const Outcome& outcome() const { return outcome_; }

 private:
  std::string Clock() const {
    return absl::StrFormat("%.6f s", std::chrono::duration<double>(now() - start_).count());
  }
  void Digest(Host host, std::string_view bytes) {
    const uint64_t stamp = SplitMix(now().time_since_epoch().count(), host);
    outcome_.trace = SplitMix(outcome_.trace ^ stamp, std::hash<std::string_view>()(bytes));
  }
  void Log(Host host, std::string_view what) {
    log_(absl::StrCat(Clock(), " host ", host, ": ", what));
  }

  EventLoop loop_;
  const TimePoint start_ = loop_.now();
  Random random_;
  const Duration max_latency_;
  const std::function<void(std::string_view)> log_;
  std::map<std::pair<Host, Host>, TimePoint> cuts_;
  TimePoint disturbed_until_;
  Outcome outcome_;
};

// Its events wait while it is frozen, and never run once it has died.
class Process {
 public:
  Process(World& world, Host host) : world_(world), host_(host) {}

  Host host() const { return host_; }
  bool alive() const { return alive_; }
  TimePoint frozen_until() const { return frozen_until_; }

  void At(TimePoint time, Event event) {
    world_.loop().At(time, [this, event = std::move(event)]() mutable {
      if (!alive_) return;
      if (world_.now() < frozen_until_) return At(frozen_until_, std::move(event));
      event();
    });
  }
  void After(Duration delay, Event event) { At(world_.now() + delay, std::move(event)); }

  // Does nothing if it is frozen already, so that the events that wait stay in order.
  void Freeze(Duration duration) {
    if (world_.now() > frozen_until_) frozen_until_ = world_.now() + duration;
  }
  void Die() { alive_ = false; }

 private:
  World& world_;
  const Host host_;
  bool alive_ = true;
  TimePoint frozen_until_;
};

// Carries events from a host to a process, in order.
class Pipe {
 public:
  Pipe(World& world, Host from, Process& to) : world_(world), from_(from), to_(to) {}

  void Send(Event event, Duration delay = {}) {
    last_arrival_ = std::max(last_arrival_, world_.Arrival(from_, to_.host()) + delay);
    to_.At(last_arrival_, std::move(event));
  }

 private:
  World& world_;
  const Host from_;
  Process& to_;
  TimePoint last_arrival_;
};

// A process's timer. It may also ring at a time that has since been replaced by a later one.
class Alarm {
 public:
  Alarm(Process& process, Event on_ring) : process_(process), on_ring_(std::move(on_ring)) {}

  void Set(std::optional<TimePoint> time) {
    if (!time || (pending_ && *pending_ <= *time)) return;
    pending_ = time;
    process_.At(*time, [this, time] {
      if (pending_ != time) return;
      pending_.reset();
      on_ring_();
    });
  }

 private:
  Process& process_;
  const Event on_ring_;
  std::optional<TimePoint> pending_;
};

}  // namespace baton::sim
