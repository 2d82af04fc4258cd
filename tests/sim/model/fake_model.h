// A model that derives each token from all that it reads in the sequence's KV slots, so that a
// stale, shared, missing or overwritten block shows as wrong output. Not thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/kv_layout.h"
#include "worker/scheduler/drafter.h"
#include "worker/scheduler/scheduler.h"

namespace baton {

// Every token that the model samples is below this.
inline constexpr int kFakeVocabSize = 40;

// The request's tokens and all of its output, computed with no cache at all.
std::vector<int32_t> ReferenceTokens(const SequenceRequest& request);

// Knows the model, but makes mistakes and sometimes gives up early.
class FakeDrafter final : public Drafter {
 public:
  void Propose(std::span<Draft> drafts) override;
  // Gives `config` this drafter, if it asks for drafts.
  SchedulerConfig Attach(SchedulerConfig config);

 private:
  uint64_t num_guesses_ = 0;
};

// The first layer stores a token; the second, a digest of the first so far.
struct FakeBlock {
  std::array<uint64_t, kBlockSize> first_layer = {};
  std::array<uint64_t, kBlockSize> second_layer = {};
};

// Like a GPU, it is told a step when that is planned, and runs it later.
class FakeDevice {
 public:
  // Devices that differ in `encoding` give the same tokens, but misread each other's blocks.
  explicit FakeDevice(const SchedulerConfig& config, uint64_t encoding = 0);

  // Fails if the step uses a row, or writes a block, that another sequence has in flight.
  absl::Status Launch(const StepPlan& plan);
  // One token for each sample.
  std::vector<int32_t> RunOldestStep();

  // For copies beside the steps.
  FakeBlock& block(BlockId id) { return blocks_.at(id); }
  // Whether a step that has yet to run does so.
  bool WillWrite(BlockId id) const;
  bool WillRead(BlockId id) const;

 private:
  // What an entry's sequence was when the step was planned.
  struct Work {
    StepEntry entry;
    SequenceId id = 0;
    int row = 0;
    uint64_t seed = 0;
    std::vector<BlockId> block_table;
    std::vector<int32_t> admitted_tokens;
    std::vector<int32_t> draft;

    int end() const { return entry.start + entry.num_tokens; }
    bool Writes(BlockId block) const;
  };

  struct Step {
    TierCopies copies;
    std::vector<Work> work;
  };

  absl::Status CheckNoClash(const Work& work) const;
  uint64_t& FirstLayer(const Work& work, int position);
  uint64_t& SecondLayer(const Work& work, int position);

  const uint64_t encoding_;
  std::deque<Step> steps_;
  std::vector<std::vector<int32_t>> rows_;
  std::vector<FakeBlock> blocks_;
  std::vector<FakeBlock> host_slots_;
};

}  // namespace baton
