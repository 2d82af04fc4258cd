// The scheduler's side of speculative decoding.
//
// A step computes a sequence's drafted tokens after its last one, and samples at every position.
// Each draw has the noise of its own position, so while the draws equal the draft they are the very
// tokens that one step each would have given, and so is the first that differs.
#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kv_layout.h"
#include "worker/scheduler/drafter.h"
#include "worker/scheduler/scheduler.h"

namespace baton {
namespace {

// The share of a step for which the device then waits, since no step can overlap one with drafts.
constexpr double kLostOverlap = 0.05;

// The tokens that earlier steps in flight will add. A drafter has to guess those too.
int NumHiddenTokens(const Sequence& sequence) { return sequence.num_unseen_tokens - 1; }

}  // namespace

// Drafts get only what the plan has left over, of tokens, rows and blocks.
void Scheduler::AddDrafts(StepPlan& plan) {
  const SpeculationConfig& config = config_.speculation;
  const int num_entries = static_cast<int>(plan.entries.size());
  const int room = std::min(config_.max_num_batched_tokens - plan.num_tokens,
                            config.max_num_rows - std::max(num_entries, plan.num_samples));
  if (room <= 0 || num_entries > config.max_batch_size) return;
  const double break_even = config.BreakEven(plan.num_tokens);

  std::vector<StepEntry*> entries;
  std::vector<Draft> drafts;
  for (StepEntry& entry : plan.entries) {
    if (!entry.samples || entry.num_tokens > 1 || entry.admitted) continue;
    const Sequence& sequence = *entry.sequence;
    const int limit =
        std::min({config.max_draft_tokens, room, sequence.max_length - sequence.length()});
    const int length = WorthwhileLength(sequence.draft_chance(), break_even, limit);
    if (length == 0) continue;
    entries.push_back(&entry);
    drafts.push_back({.sequence = &sequence, .max_tokens = NumHiddenTokens(sequence) + length});
  }
  if (drafts.empty()) return;
  config.drafter->Propose(drafts);

  double profit = 0;
  int left = room;
  for (Draft& draft : drafts) {
    std::vector<int32_t>& tokens = draft.tokens;
    const int num_hidden = std::min<int>(NumHiddenTokens(*draft.sequence), std::ssize(tokens));
    tokens.erase(tokens.begin(), tokens.begin() + num_hidden);
    const int length = std::min<int>(left, std::ssize(tokens));
    tokens.resize(length);
    left -= length;
    profit += ExpectedProfit(draft.sequence->draft_chance(), break_even, length);
  }
  if (profit < kLostOverlap * plan.num_samples) return;
  for (size_t index = 0; index < drafts.size(); ++index) {
    AddDraft(*entries[index], drafts[index].tokens, plan);
  }
}

void Scheduler::AddDraft(StepEntry& entry, std::span<const int32_t> tokens, StepPlan& plan) {
  std::vector<BlockId>& table = entry.sequence->block_table;
  const int start = entry.start + entry.num_tokens;
  const auto capacity = [&] { return static_cast<int>(table.size()) * kBlockSize - start; };
  while (capacity() < std::ssize(tokens) && NumSpareBlocks() > 0) {
    table.push_back(cache_.Allocate());
  }
  const int length = std::min<int>(capacity(), std::ssize(tokens));
  if (length == 0) return;
  for (int index = start / kBlockSize; index * kBlockSize < start + length; ++index) {
    cache_.MarkWritten(table[index]);
  }
  entry.first_drafted = static_cast<int>(plan.drafted.size());
  entry.num_drafted = length;
  entry.num_tokens += length;
  plan.drafted.insert(plan.drafted.end(), tokens.begin(), tokens.begin() + length);
  plan.num_tokens += length;
  plan.num_samples += length;
}

// Returns how many of the draft's tokens the draws confirm. Nothing counts after a stop token.
int Scheduler::JudgeDraft(Sequence& sequence, std::span<const int32_t> draft,
                          std::span<const int32_t> draws) {
  int num_accepted = 0;
  while (num_accepted < std::ssize(draft) && draws[num_accepted] == draft[num_accepted] &&
         !sequence.stop_tokens.contains(draft[num_accepted])) {
    ++num_accepted;
  }
  // Their KV is in place. That of the others is overwritten before anything reads it.
  sequence.num_planned_tokens += num_accepted;
  sequence.draft_record.Add(static_cast<int>(sequence.tokens.size()) + num_accepted + 1,
                            static_cast<int>(draft.size()), num_accepted);
  ++counters_.drafts;
  counters_.draft_tokens += std::ssize(draft);
  for (int index = 0; index < num_accepted; ++index) ++counters_.accepted_by_position[index];
  return num_accepted;
}

}  // namespace baton
