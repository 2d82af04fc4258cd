// Why a hand-off was made and how it ended. Plain values.
#pragma once

#include <cstdint>

namespace baton {

enum class HandoffKind : uint8_t {
  // A sequence leaves a prefill worker with its first token.
  kSplit,
  // A sequence leaves a draining worker.
  kDrain,
  // A sequence leaves a worker whose KV cache is nearly full.
  kRebalance,
  // A prompt's prefix is copied from a peer before the request starts.
  kPrefixFetch,
};

// After kFailed or kRefused a split, a drain or a prefix fetch computes what is missing, and a
// sequence that was to be rebalanced stays.
enum class HandoffResult : uint8_t {
  // The request went on from the blocks that the source had. They may be none, as for a sequence
  // shorter than a block.
  kMoved,
  // A worker reported an error or was lost, or the deadline passed.
  kFailed,
  // The two workers cannot exchange blocks, so none were asked for.
  kRefused,
  // The request finished or was cancelled first.
  kAbandoned,
};

struct HandoffStats {
  HandoffKind kind = HandoffKind::kSplit;
  HandoffResult result = HandoffResult::kMoved;
  // What crossed between the workers, and how long that took by the destination's clock.
  int64_t blocks = 0;
  int64_t bytes = 0;
  double seconds = 0;
};

}  // namespace baton
