// Seeded random runs of the scheduler over a fake model. The model derives each token from what it
// reads in the KV slots, so a stale, shared or missing block shows as wrong output.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "kernels/kv_layout.h"
#include "kernels/sampling_noise.h"
#include "worker/scheduler/scheduler.h"

namespace baton {
namespace {

constexpr int kVocabSize = 40;
constexpr int32_t kStopToken = 0;

// The model has two layers. The first stores a token; the second, a digest of the first so far.
uint64_t FirstLayer(int32_t token, int position) { return SplitMix(token, position); }
int32_t TokenFrom(uint64_t digest, uint64_t seed) { return SplitMix(digest, seed) % kVocabSize; }

// The whole sequence, computed with no cache at all.
std::vector<int32_t> Reference(const SequenceRequest& request) {
  std::vector<int32_t> tokens = request.tokens;
  uint64_t second_layer = 0;
  uint64_t digest = 0;
  for (int position = 0; std::ssize(tokens) < request.max_length; ++position) {
    second_layer = SplitMix(second_layer, FirstLayer(tokens[position], position));
    digest = SplitMix(digest, second_layer);
    if (position + 1 < std::ssize(tokens)) continue;
    tokens.push_back(TokenFrom(digest, request.sampling.seed));
    if (request.stop_tokens.contains(tokens.back())) break;
  }
  return tokens;
}

// Like a GPU, it is told a step when that is planned, and runs it as late as it can.
class FakeDevice {
 public:
  explicit FakeDevice(const SchedulerConfig& config)
      : rows_(config.max_num_seqs),
        first_layer_(config.num_blocks * kBlockSize),
        second_layer_(config.num_blocks * kBlockSize) {}

  void Launch(const StepPlan& plan) {
    std::vector<Work> step;
    for (const StepEntry& entry : plan.entries) {
      const Sequence& sequence = *entry.sequence;
      step.push_back({entry, sequence.id, sequence.row, sequence.sampling.seed,
                      sequence.block_table, sequence.tokens});
      ExpectNoClashInFlight(step.back());
    }
    steps_.push_back(std::move(step));
  }

  std::vector<int32_t> RunOldestStep() {
    const std::vector<Work> step = std::move(steps_.front());
    steps_.pop_front();
    for (const Work& work : step) {
      if (work.entry.admitted) rows_[work.row] = work.tokens;
      for (int position = work.entry.start; position < work.end(); ++position) {
        first_layer_[work.Slot(position)] = FirstLayer(rows_[work.row].at(position), position);
      }
    }
    for (const Work& work : step) {
      uint64_t digest = 0;
      for (int position = 0; position < work.end(); ++position) {
        digest = SplitMix(digest, first_layer_[work.Slot(position)]);
        if (position >= work.entry.start) second_layer_[work.Slot(position)] = digest;
      }
    }
    std::vector<int32_t> tokens;
    for (const Work& work : step) {
      if (!work.entry.samples) continue;
      uint64_t digest = 0;
      for (int position = 0; position < work.end(); ++position) {
        digest = SplitMix(digest, second_layer_[work.Slot(position)]);
      }
      tokens.push_back(TokenFrom(digest, work.seed));
      rows_[work.row].push_back(tokens.back());
    }
    return tokens;
  }

 private:
  struct Work {
    StepEntry entry;
    SequenceId id;
    int row;
    uint64_t seed;
    std::vector<BlockId> block_table;
    std::vector<int32_t> tokens;

    int end() const { return entry.start + entry.num_tokens; }
    int Slot(int position) const {
      return block_table.at(position / kBlockSize) * kBlockSize + position % kBlockSize;
    }
  };

  void ExpectNoClashInFlight(const Work& work) const {
    for (const std::vector<Work>& step : steps_) {
      for (const Work& other : step) {
        if (other.id == work.id) continue;
        EXPECT_NE(other.row, work.row);
        for (int index = work.entry.start / kBlockSize; index * kBlockSize < work.end(); ++index) {
          EXPECT_EQ(std::ranges::count(other.block_table, work.block_table[index]), 0);
        }
      }
    }
  }

  std::deque<std::vector<Work>> steps_;
  std::vector<std::vector<int32_t>> rows_;
  std::vector<uint64_t> first_layer_;
  std::vector<uint64_t> second_layer_;
};

class RandomRun {
 public:
  explicit RandomRun(int seed)
      : random_(seed),
        config_{.num_blocks = Between(2, 14),
                .max_num_seqs = Between(1, 8),
                .max_num_batched_tokens = Between(1, Between(4, 100)),
                .enable_prefix_caching = Between(0, 4) > 0},
        max_steps_in_flight_(Between(1, 3)),
        scheduler_(config_),
        device_(config_) {}

  SchedulerCounters Run() {
    for (int remaining = kNumSequences; remaining > 0 || !live_.empty();) {
      while (remaining > 0 && Between(0, 5) == 0) {
        Submit();
        --remaining;
      }
      if (!live_.empty() && Between(0, 60) == 0) Cancel();
      Step();
      if (testing::Test::HasFailure()) return {};
    }
    while (scheduler_.num_steps_in_flight() > 0) Step();
    EXPECT_EQ(scheduler_.num_used_blocks(), 0);
    EXPECT_EQ(scheduler_.Plan(), nullptr);
    return scheduler_.counters();
  }

 private:
  static constexpr int kNumSequences = 12;

  struct Expectation {
    std::vector<int32_t> tokens;
    size_t num_seen = 0;
  };

  int Between(int min, int max) { return min + static_cast<int>(random_() % (max - min + 1)); }

  // Most requests begin like an earlier one, output included; some resume in mid-output.
  void Submit() {
    const int max_length = Between(2, config_.num_blocks * kBlockSize);
    const int length = Between(1, Between(1, max_length - 1));
    SequenceRequest request = {.num_prompt_tokens = Between(0, 3) > 0 ? length : Between(1, length),
                               .max_length = max_length};
    if (!history_.empty() && Between(0, 3) > 0) {
      request.tokens = history_[Between(0, static_cast<int>(history_.size()) - 1)];
    }
    while (std::ssize(request.tokens) < length) {
      request.tokens.push_back(Between(0, kVocabSize - 1));
    }
    request.tokens.resize(length);
    request.sampling.seed = Between(0, 1);
    if (Between(0, 1) == 0) request.stop_tokens = {kStopToken};
    history_.push_back(Reference(request));
    live_[scheduler_.Submit(std::move(request))] = {history_.back(), static_cast<size_t>(length)};
  }

  void Cancel() {
    const auto victim = std::next(live_.begin(), Between(0, static_cast<int>(live_.size()) - 1));
    scheduler_.Cancel(victim->first);
    live_.erase(victim);
  }

  void Step() {
    const bool device_was_idle = scheduler_.num_steps_in_flight() == 0;
    const StepPlan* plan = scheduler_.Plan();
    scheduler_.CheckInvariants();
    if (device_was_idle && !live_.empty()) {
      ASSERT_NE(plan, nullptr);
      ASSERT_EQ(plan->entries[0].sequence->id, live_.begin()->first) << "the oldest must advance";
    }
    if (plan != nullptr) device_.Launch(*plan);
    const int num_in_flight = scheduler_.num_steps_in_flight();
    if (plan != nullptr ? num_in_flight == max_steps_in_flight_ : num_in_flight > 0) Commit();
  }

  void Commit() {
    const std::vector<int32_t> tokens = device_.RunOldestStep();
    for (const TokenOutput& output : scheduler_.Commit(tokens)) {
      ASSERT_TRUE(live_.contains(output.id)) << "output after the end";
      Expectation& expected = live_[output.id];
      ASSERT_EQ(tokens[output.sample_index], expected.tokens[expected.num_seen++]);
      ASSERT_EQ(output.finish != Finish::kNone, expected.num_seen == expected.tokens.size());
      if (output.finish != Finish::kNone) live_.erase(output.id);
    }
    scheduler_.CheckInvariants();
  }

  std::mt19937 random_;
  const SchedulerConfig config_;
  const int max_steps_in_flight_;
  Scheduler scheduler_;
  FakeDevice device_;
  std::map<SequenceId, Expectation> live_;
  std::vector<std::vector<int32_t>> history_;
};

TEST(SchedulerRandomRunTest, EverySequenceGetsTheTokensOfAnUncachedRun) {
  int64_t preemptions = 0;
  int64_t cache_hits = 0;
  for (int seed = 0; seed < 500; ++seed) {
    const SchedulerCounters counters = RandomRun(seed).Run();
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
    preemptions += counters.preemptions;
    cache_hits += counters.prefix_cache_hits;
  }
  // Otherwise the runs would have proved little.
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(cache_hits, 5000);
}

}  // namespace
}  // namespace baton
