// Runs the cluster simulator. BATON_SIM_SEEDS=first:count chooses the seeds; a count of 1 also
// prints that run's every message.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "tests/sim/cluster/scenario.h"
#include "tests/sim/cluster/simulation.h"

namespace baton::sim {
namespace {

using ::testing::HasSubstr;

// Each of these must happen in a run of the default size, or its passing proves little.
constexpr std::array kExpectedEvents = {
    "blocks restored",
    "blocks transferred",
    "chunks dropped",
    "drafts",
    "finished after a failover, n = 1",
    "finished after a failover, n > 1",
    "hand-off: drain failed",
    "hand-off: drain moved",
    "hand-off: drain refused",
    "hand-off: prefix fetch failed",
    "hand-off: prefix fetch moved",
    "hand-off: rebalance moved",
    "hand-off: split abandoned",
    "hand-off: split failed",
    "hand-off: split moved",
    "leases expired",
    "leases extended",
    "preemptions",
    "prefix cache hits",
    "requests cancelled",
    "requests failed: no worker",
    "requests failed: poison",
    "requests refused: queue full",
    "router restarts",
    "silent workers dropped",
    "transfer disconnects",
    "transfer messages lost",
    "workers drained",
    "workers lost in mid-transfer",
};

struct Seeds {
  static constexpr uint64_t kDefaultCount = 500;

  uint64_t first = 0;
  uint64_t count = kDefaultCount;
};

Seeds ChosenSeeds() {
  Seeds seeds;
  const char* text = std::getenv("BATON_SIM_SEEDS");
  if (text == nullptr) return seeds;
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits(':', 1));
  QCHECK(absl::SimpleAtoi(parts.first, &seeds.first) &&
         absl::SimpleAtoi(parts.second, &seeds.count) && seeds.count > 0)
      << "BATON_SIM_SEEDS must be first:count, not \"" << text << '"';
  return seeds;
}

// While one lives, a crash says how to replay the seed. Components abort on a broken invariant.
class ReplayHint {
 public:
  explicit ReplayHint(uint64_t seed) {
    text_ = absl::StrCat("Replay with BATON_SIM_SEEDS=", seed, ":1\n");
    for (const int signal : kSignals) std::signal(signal, &OnCrash);
  }
  ~ReplayHint() {
    for (const int signal : kSignals) std::signal(signal, SIG_DFL);
  }

  static const std::string& text() { return text_; }

 private:
  static constexpr std::array kSignals = {SIGABRT, SIGSEGV, SIGFPE};

  static void OnCrash(int signal) {
    std::ignore = write(STDERR_FILENO, text_.data(), text_.size());
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }

  static inline std::string text_;
};

// An exception aborts too, instead of unwinding past the hint.
Outcome RunSeed(uint64_t seed, bool verbose = false) noexcept {
  const ReplayHint hint(seed);
  if (!verbose) return Simulate(DrawScenario(seed), seed);
  return Simulate(DrawScenario(seed), seed,
                  [](std::string_view line) { std::cerr << line << '\n'; });
}

TEST(SimTest, EveryRunKeepsTheRules) {
  constexpr int kMaxFailuresShown = 10;
  const Seeds seeds = ChosenSeeds();
  Counts totals;
  int num_failures = 0;
  for (uint64_t seed = seeds.first; seed < seeds.first + seeds.count; ++seed) {
    const Outcome outcome = RunSeed(seed, /*verbose=*/seeds.count == 1);
    for (const auto& [name, count] : outcome.counts) totals[name] += count;
    if (outcome.violation.empty()) continue;
    ADD_FAILURE() << outcome.violation << '\n' << ReplayHint::text();
    ASSERT_LT(++num_failures, kMaxFailuresShown);
  }
  for (const auto& [name, count] : totals) absl::PrintF("%12d  %s\n", count, name);
  if (seeds.count < Seeds::kDefaultCount) return;
  for (const char* name : kExpectedEvents) EXPECT_GT(totals[name], 0) << name;
}

TEST(SimTest, TheSameSeedGivesTheSameTrace) {
  uint64_t previous_trace = 0;
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const uint64_t trace = RunSeed(seed).trace;
    EXPECT_EQ(RunSeed(seed).trace, trace) << ReplayHint::text();
    EXPECT_NE(std::exchange(previous_trace, trace), trace);
  }
}

TEST(SimTest, NoticesOneFlippedBitInTransferredBlocks) {
  int num_noticed = 0;
  int num_missed = 0;
  for (uint64_t seed = 0; seed < 50; ++seed) {
    Scenario scenario = DrawScenario(seed);
    for (WorkerSpec& worker : scenario.workers) worker.sabotaged = true;
    Outcome outcome = Simulate(scenario, seed);
    if (!outcome.violation.empty()) {
      EXPECT_THAT(outcome.violation, HasSubstr("wrong token")) << "seed " << seed;
      ++num_noticed;
    } else if (outcome.counts["blocks transferred"] > 0) {
      // As when the request ended before it could use them.
      ++num_missed;
    }
  }
  EXPECT_GT(num_noticed, 4 * num_missed);
}

}  // namespace
}  // namespace baton::sim
