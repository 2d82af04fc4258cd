// What the scheduler is given, what it keeps, and what it hands out. Plain data.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "kernels/ops.h"
#include "kernels/samplers/chain.h"
#include "proto/block_hash.h"
#include "worker/scheduler/adapter_slots.h"
#include "worker/scheduler/block_cache.h"
#include "worker/scheduler/speculation.h"

namespace baton {

// Rises with each Submit, so the lower id is the older sequence.
using SequenceId = uint64_t;

// The lower rank is served first and preempted last.
struct Rank {
  int priority = 0;
  SequenceId id = 0;

  friend std::strong_ordering operator<=>(const Rank&, const Rank&) = default;
};

// As in kernels/ops.h. Empty is no set.
using TokenSet = std::vector<uint32_t>;

// What a sequence has if its SampleParams do not say it all.
struct SequenceChain {
  // Whoever sees a result updates mirostat_mu, before the next step is planned.
  ChainParams params;
  TokenSet breakers;
  TokenSet allowed;
  // The same without the stop tokens, for as long as the sequence is shorter than min_length.
  TokenSet allowed_early;
  int min_length = 0;
  // If not, the SampleParams suffice from then on.
  bool outlasts_min_length = false;
  // Each draw has a set of its own, from a grammar, once the tokens before it are known.
  bool is_masked = false;
};

// One choice of a request, new or resumed.
struct SequenceRequest {
  // The prompt, then any output so far. Not empty, and shorter than max_length.
  std::vector<int32_t> tokens;
  int num_prompt_tokens = 0;
  // The sequence ends when it has this many tokens, the prompt included.
  int max_length = 0;
  absl::flat_hash_set<int32_t> stop_tokens;
  BlockHash root_hash;
  int priority = 0;  // Lower goes first.
  // If not -1, each token of the prompt but the first is scored, with this many of the best. Only
  // for a sequence without output.
  int num_prompt_logprobs = -1;

  // Only carried for the executor, which fills in the fields that say where things lie.
  SampleParams sampling;
  std::vector<LogitBias> biases;
  std::shared_ptr<SequenceChain> chain;    // Optional.
  std::shared_ptr<const Adapter> adapter;  // Optional.
};

inline constexpr int kNoRow = -1;

struct Sequence : SequenceRequest {
  SequenceId id = 0;
  // Tokens that steps in flight will append. Until Commit only the device knows them.
  int num_unseen_tokens = 0;
  int num_steps_in_flight = 0;
  // The hashes of the full blocks of `tokens`.
  std::vector<BlockHash> block_hashes;
  // Prompt tokens found in the cache at the first admission; -1 before it.
  int num_cached_tokens = -1;
  // Tokens that it must still have planned before it decodes; while it waits, an estimate.
  int num_prefill_tokens = 0;
  // The blocks of the lease that it came with, held while it waits.
  std::vector<BlockId> inherited_blocks;
  // How many blocks it was handed, or has computed. It may reuse them without prefix caching.
  int num_own_blocks = 0;
  DraftRecord draft_record;
  // The first positions, whose logits have been planned to score the prompt's next token.
  int num_scored = 0;

  // The rest is set at admission, and given up on preemption or at the end.
  int row = kNoRow;  // In the device's token table.
  int adapter_slot = kNoSlot;
  std::vector<BlockId> block_table;
  // Tokens whose KV is stored, or will be once the steps in flight have run. Drafted ones
  // count only when they have been accepted.
  int num_planned_tokens = 0;
  int num_published_blocks = 0;

  Rank rank() const { return {priority, id}; }
  int length() const { return static_cast<int>(tokens.size()) + num_unseen_tokens; }
  bool is_scoring() const { return num_prompt_logprobs >= 0 && num_scored < num_prompt_tokens - 1; }
  // A step draws a draft's tokens side by side, but each of mirostat's depends on the last.
  double draft_chance() const {
    if (chain != nullptr && chain->params.mirostat) return 0;
    return draft_record.Chance(static_cast<int>(tokens.size()));
  }
};

// One sequence's share of a step: the tokens at positions [start, start + num_tokens).
struct StepEntry {
  Sequence* sequence = nullptr;
  int start = 0;
  int num_tokens = 0;
  // The sequence has just been given its row, which does not hold its tokens yet.
  bool admitted = false;
  // The entry reaches the end of the sequence, so the step appends a token.
  bool samples = false;
  // Its last tokens are guesses, from this place in StepPlan::drafted. Each adds a sample.
  int num_drafted = 0;
  int first_drafted = 0;
  // Tokens of the prompt that it scores. Their samples come first.
  int num_scored = 0;

  // They are of its last tokens.
  int num_samples() const { return num_scored + (samples ? 1 + num_drafted : 0); }
};

struct StepPlan {
  // Between the pool and the host tier, before the forward pass.
  TierCopies copies;
  // Those of one token come first; otherwise they are in order of rank.
  std::vector<StepEntry> entries;
  int num_tokens = 0;
  int num_prefill_tokens = 0;
  int num_samples = 0;
  std::vector<int32_t> drafted;
  std::vector<SlotFill> slot_fills;

  std::span<const int32_t> DraftOf(const StepEntry& entry) const {
    return std::span(drafted).subspan(entry.first_drafted, entry.num_drafted);
  }
};

enum class Finish : uint8_t { kNone, kStop, kLength };

// A token that a committed step added to a sequence, or scored. Those of one sequence are adjacent.
struct TokenOutput {
  SequenceId id = 0;
  // Which of the step's samples it is.
  int sample_index = 0;
  Finish finish = Finish::kNone;
  bool is_of_prompt = false;
};

}  // namespace baton
