// When speculative decoding pays. Pure; not thread-safe.
//
// A step costs the time to read the weights, plus a time for each token. A drafted token is worth
// its share of that only if it is likely enough to be accepted, which each sequence's record tells.
#pragma once

#include <limits>

namespace baton {

class Drafter;

struct SpeculationConfig {
  // Null turns speculation off. It must outlive the scheduler.
  Drafter* drafter = nullptr;
  int max_draft_tokens = 0;  // For one sequence in one step.
  // The most entries and drafted tokens that a step may have together: each takes a row of logits.
  int max_num_rows = 0;
  // A step that has more sequences than this drafts nothing.
  int max_batch_size = std::numeric_limits<int>::max();
  // The tokens whose arithmetic takes as long as reading the weights.
  double tokens_per_weight_read = 1;
  // The time to draft a token, as a share of a step.
  double draft_cost = 0;

  // The chance of acceptance at which a drafted token earns what it costs, in a step that would
  // otherwise have `num_tokens`.
  double BreakEven(int num_tokens) const {
    return num_tokens / (num_tokens + tokens_per_weight_read) + draft_cost;
  }
};

// How one sequence's drafts have fared of late. `length` is always the sequence's.
class DraftRecord {
 public:
  // What a sequence starts from, and returns to while it drafts nothing.
  static constexpr double kInitialChance = 0.8;

  // The chance that a drafted token is accepted if those before it are. It is 0 during the pause
  // that follows several useless drafts, which doubles with each further one.
  double Chance(int length) const;
  void Add(int length, int num_drafted, int num_accepted);

 private:
  double Fading(int length) const;

  // Tokens, the older of which count for less. Those behind a rejected one were never judged.
  double accepted_ = 0;
  double rejected_ = 0;
  int length_ = 0;  // At the last Add.
  int num_useless_in_a_row_ = 0;
};

// How many tokens of a draft are each at least `break_even` likely to be accepted, up to `limit`.
int WorthwhileLength(double chance, double break_even, int limit);

// The tokens that a draft of `length` is expected to gain, less those that its cost is worth.
double ExpectedProfit(double chance, double break_even, int length);

}  // namespace baton
