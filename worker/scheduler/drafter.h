// Guesses how sequences go on. A guess can change how soon tokens come, but never which.
//
// Called by the thread that owns the scheduler.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/scheduler/sequence.h"

namespace baton {

struct Draft {
  const Sequence* sequence = nullptr;
  int max_tokens = 0;
  // The guess at what follows sequence->tokens. It may be short or empty.
  std::vector<int32_t> tokens;
};

class Drafter {
 public:
  virtual ~Drafter() = default;
  // Fills in each draft's tokens, from the model's vocabulary. The most urgent comes first.
  virtual void Propose(std::span<Draft> drafts) = 0;
};

}  // namespace baton
