// Drafts by lookup: where a sequence's last tokens came before, it guesses that the same follows.
//
// Pure, and keeps nothing between calls, so a sequence that moves loses nothing.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/scheduler/drafter.h"

namespace baton {

class NgramDrafter final : public Drafter {
 public:
  // The lengths of the matches that count: 1 <= min_match <= max_match.
  NgramDrafter(int min_match, int max_match) : min_match_(min_match), max_match_(max_match) {}

  void Propose(std::span<Draft> drafts) override;

  // The `count` tokens after the longest match, the latest among equals; none if there is no match.
  std::vector<int32_t> Lookup(std::span<const int32_t> tokens, int count) const;

 private:
  const int min_match_;
  const int max_match_;
};

}  // namespace baton
