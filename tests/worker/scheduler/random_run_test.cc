// Seeded random runs of the scheduler over a fake model, with priorities, a host tier, and a peer
// that reads and writes held blocks as early as it is allowed to.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "kernels/kv_layout.h"
#include "tests/sim/model/fake_model.h"
#include "worker/scheduler/scheduler.h"

namespace baton {
namespace {

constexpr int32_t kStopToken = 0;

// The full blocks of `tokens`, from a worker that has nothing else to do.
std::vector<FakeBlock> ComputeBlocks(const std::vector<int32_t>& tokens) {
  const int length = static_cast<int>(tokens.size());
  if (length < kBlockSize) return {};
  const SchedulerConfig config = {
      .num_blocks = length / kBlockSize + 1, .max_num_seqs = 1, .max_num_batched_tokens = length};
  Scheduler scheduler(config);
  FakeDevice device(config);
  scheduler.Submit({.tokens = tokens, .num_prompt_tokens = length, .max_length = length + 1});
  const StepPlan& plan = *scheduler.Plan();
  EXPECT_EQ(device.Launch(plan), absl::OkStatus());
  device.RunOldestStep();
  std::vector<FakeBlock> blocks(length / kBlockSize);
  for (size_t index = 0; index < blocks.size(); ++index) {
    blocks[index] = device.block(plan.entries[0].sequence->block_table[index]);
  }
  return blocks;
}

class RandomRun {
 public:
  RandomRun(int seed, bool speculates)
      : random_(seed),
        config_{.num_blocks = Between(2, 14),
                .max_num_seqs = Between(1, 8),
                .max_num_batched_tokens = Between(1, Between(4, 100)),
                .enable_prefix_caching = Between(0, 4) > 0,
                .num_host_blocks = Between(0, 1) * Between(1, 20),
                .speculation = speculates ? PickSpeculation() : SpeculationConfig()},
        max_steps_in_flight_(Between(1, 3)),
        max_priority_(Between(0, 2)),
        scheduler_(drafter_.Attach(config_)),
        device_(config_) {}

  void Run() {
    for (int turn = 0; num_submitted_ < kNumSequences || !live_.empty(); ++turn) {
      ASSERT_LT(turn, kMaxTurns) << "no progress";
      while (num_submitted_ < kNumSequences && Between(0, 9) == 0) Submit(PickTokens());
      if (!live_.empty() && Between(0, 60) == 0) Cancel();
      if (num_submitted_ < kNumSequences && Between(0, 3) == 0) OpenHold();
      AdvanceHolds();
      Step();
      CheckCacheChanges();
      if (testing::Test::HasFailure()) return;
    }
    for (const auto& [id, handoff] : std::exchange(handoffs_, {})) scheduler_.Release(id);
    do {
      Step();
    } while (scheduler_.num_steps_in_flight() > 0);
    EXPECT_EQ(scheduler_.num_used_blocks(), 0);
    EXPECT_EQ(scheduler_.num_prefill_tokens(), 0);
    EXPECT_EQ(scheduler_.Plan(), nullptr);
  }

  const SchedulerCounters& counters() const { return scheduler_.counters(); }
  int num_blocks_received() const { return num_blocks_received_; }

 private:
  static constexpr int kNumSequences = 16;
  static constexpr int kMaxTurns = 100'000;

  struct Expectation {
    Rank rank;
    std::vector<int32_t> tokens;
    size_t num_seen = 0;
    size_t num_given = 0;
  };

  struct Handoff {
    const Hold* hold = nullptr;
    std::vector<int32_t> tokens;
    bool incoming = false;
    StepNumber after_step = 0;
    bool copied = false;
  };

  int Between(int min, int max) { return min + static_cast<int>(random_() % (max - min + 1)); }

  SpeculationConfig PickSpeculation() {
    return {.max_draft_tokens = Between(1, 20),
            .max_num_rows = Between(2, 40),
            .tokens_per_weight_read = 64};
  }

  // Mostly those of an earlier request, output included.
  std::vector<int32_t> PickTokens() {
    if (history_.empty() || Between(0, 3) == 0) return {};
    return history_[Between(0, static_cast<int>(history_.size()) - 1)];
  }

  // Some resume in mid-output.
  void Submit(std::vector<int32_t> prefix, std::optional<HoldId> lease = std::nullopt) {
    const int max_length = Between(2, config_.num_blocks * kBlockSize);
    const int length = Between(1, Between(1, max_length - 1));
    SequenceRequest request = {.tokens = std::move(prefix),
                               .num_prompt_tokens = Between(0, 3) > 0 ? length : Between(1, length),
                               .max_length = max_length,
                               .priority = Between(0, max_priority_)};
    while (std::ssize(request.tokens) < length) {
      request.tokens.push_back(Between(0, kFakeVocabSize - 1));
    }
    request.tokens.resize(length);
    request.sampling.seed = Between(0, 1);
    if (Between(0, 1) == 0) request.stop_tokens = {kStopToken};
    const bool scores = request.num_prompt_tokens == length && Between(0, 5) == 0;
    if (scores) request.num_prompt_logprobs = 0;
    history_.push_back(ReferenceTokens(request));
    const SequenceId id = scheduler_.Submit(request, lease);
    live_[id] = {{request.priority, id},
                 history_.back(),
                 static_cast<size_t>(scores ? 1 : length),
                 static_cast<size_t>(length)};
    ++num_submitted_;
  }

  void Cancel() {
    const auto victim = std::next(live_.begin(), Between(0, static_cast<int>(live_.size()) - 1));
    scheduler_.Cancel(victim->first);
    live_.erase(victim);
  }

  void OpenHold() {
    Handoff handoff = {.tokens = PickTokens(), .incoming = Between(0, 1) == 0};
    std::vector<BlockHash> hashes;
    ExtendBlockHashes({}, handoff.tokens, hashes);
    const Hold& hold = handoff.incoming ? scheduler_.Reserve(hashes) : scheduler_.Pin(hashes);
    handoff.hold = &hold;
    handoff.after_step = scheduler_.LastStepOn(
        std::span(hold.blocks).subspan(handoff.incoming ? hold.num_filled : 0));
    handoffs_[hold.id] = std::move(handoff);
  }

  void AdvanceHolds() {
    for (auto next = handoffs_.begin(); next != handoffs_.end();) {
      auto& [id, handoff] = *next;
      if (!handoff.copied && handoff.after_step <= scheduler_.num_committed_steps()) {
        const std::vector<FakeBlock> blocks = ComputeBlocks(handoff.tokens);
        handoff.incoming ? Receive(*handoff.hold, blocks) : Send(*handoff.hold, blocks);
        handoff.copied = true;
      }
      if (Between(0, 3) > 0) {
        ++next;
        continue;
      }
      if (handoff.incoming && num_submitted_ < kNumSequences && Between(0, 1) == 0) {
        Submit(Between(0, 9) > 0 ? handoff.tokens : PickTokens(), id);
      }
      scheduler_.Release(id);
      next = handoffs_.erase(next);
    }
  }

  void Send(const Hold& hold, std::span<const FakeBlock> expected) {
    for (size_t index = 0; index < hold.blocks.size(); ++index) {
      EXPECT_FALSE(device_.WillWrite(hold.blocks[index]));
      EXPECT_EQ(device_.block(hold.blocks[index]).second_layer, expected[index].second_layer);
    }
  }

  // Some transfers break off, and leave their last blocks spoiled.
  void Receive(const Hold& hold, std::span<const FakeBlock> blocks) {
    const int num_blocks = static_cast<int>(hold.blocks.size());
    const int num_filled = Between(0, 2) > 0 ? num_blocks : Between(hold.num_filled, num_blocks);
    for (int index = hold.num_filled; index < num_blocks; ++index) {
      const BlockId block = hold.blocks[index];
      EXPECT_FALSE(device_.WillWrite(block) || device_.WillRead(block));
      device_.block(block) = index < num_filled ? blocks[index] : FakeBlock();
    }
    num_blocks_received_ += num_filled - hold.num_filled;
    scheduler_.Fill(hold.id, num_filled);
  }

  void Step() {
    const bool device_was_idle = scheduler_.num_steps_in_flight() == 0;
    const StepPlan* plan = scheduler_.Plan();
    scheduler_.CheckInvariants();
    if (device_was_idle && !live_.empty() && handoffs_.empty()) {
      ASSERT_NE(plan, nullptr);
      const SequenceId first = std::ranges::min_element(live_, {}, [](const auto& entry) {
                                 return entry.second.rank;
                               })->first;
      ASSERT_TRUE(std::ranges::any_of(plan->entries, [&](const StepEntry& entry) {
        return entry.sequence->id == first;
      })) << "the most urgent must advance";
    }
    if (plan != nullptr) {
      ASSERT_EQ(device_.Launch(*plan), absl::OkStatus());
    }
    const int num_in_flight = scheduler_.num_steps_in_flight();
    if (plan != nullptr ? num_in_flight == max_steps_in_flight_ : num_in_flight > 0) Commit();
  }

  void Commit() {
    const std::vector<int32_t> tokens = device_.RunOldestStep();
    for (const TokenOutput& output : scheduler_.Commit(tokens)) {
      ASSERT_TRUE(live_.contains(output.id)) << "output after the end";
      Expectation& expected = live_[output.id];
      ASSERT_EQ(output.is_of_prompt, expected.num_seen < expected.num_given);
      ASSERT_EQ(tokens[output.sample_index], expected.tokens[expected.num_seen++]);
      ASSERT_EQ(output.finish != Finish::kNone, expected.num_seen == expected.tokens.size());
      if (output.finish != Finish::kNone) live_.erase(output.id);
    }
    scheduler_.CheckInvariants();
  }

  // Whoever follows the changes knows the cache exactly.
  void CheckCacheChanges() {
    for (const auto& [hash, stored] : scheduler_.TakeCacheChanges()) {
      ASSERT_TRUE(stored ? index_.insert(hash).second : index_.erase(hash) == 1);
    }
    const std::vector<BlockHash> snapshot = scheduler_.CacheSnapshot();
    ASSERT_EQ(snapshot.size(), index_.size());
    for (const BlockHash& hash : snapshot) ASSERT_TRUE(index_.contains(hash));
  }

  std::mt19937 random_;
  const SchedulerConfig config_;
  const int max_steps_in_flight_;
  const int max_priority_;
  FakeDrafter drafter_;
  Scheduler scheduler_;
  FakeDevice device_;
  int num_submitted_ = 0;
  std::map<SequenceId, Expectation> live_;
  std::vector<std::vector<int32_t>> history_;
  std::map<HoldId, Handoff> handoffs_;
  int num_blocks_received_ = 0;
  absl::flat_hash_set<BlockHash> index_;
};

TEST(SchedulerRandomRunTest, EverySequenceGetsTheTokensOfAnUncachedRun) {
  int64_t preemptions = 0;
  int64_t cache_hits = 0;
  int64_t blocks_restored = 0;
  int64_t blocks_received = 0;
  for (int seed = 0; seed < 500; ++seed) {
    RandomRun run(seed, /*speculates=*/false);
    run.Run();
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
    preemptions += run.counters().preemptions;
    cache_hits += run.counters().prefix_cache_hits;
    blocks_restored += run.counters().blocks_restored;
    blocks_received += run.num_blocks_received();
  }
  // Otherwise the runs would have proved little.
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(cache_hits, 5000);
  EXPECT_GT(blocks_restored, 500);
  EXPECT_GT(blocks_received, 500);
}

TEST(SchedulerRandomRunTest, DraftsChangeNoToken) {
  int64_t preemptions = 0;
  int64_t drafted = 0;
  int64_t accepted = 0;
  for (int seed = 0; seed < 300; ++seed) {
    RandomRun run(seed, /*speculates=*/true);
    run.Run();
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
    preemptions += run.counters().preemptions;
    drafted += run.counters().draft_tokens;
    for (const int64_t count : run.counters().accepted_by_position) accepted += count;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(accepted, 10'000);
  EXPECT_GT(drafted - accepted, 10'000);
}

}  // namespace
}  // namespace baton
