// Judges the Sample op's results by what kernels/ops.h says, in double precision and with a full
// sort. Pure.
//
// Float arithmetic can tip a close call. So a top-p or min-p cut may move by 1e-4 of its value, the
// token drawn may be 1e-4 short of the best score, and a logprob may be 5e-5 off. The top-k cut, a
// greedy token and the order of the top tokens are exact.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "kernels/ops.h"
#include "kernels/samplers/chain.h"

namespace baton {

// One row of the op. `params` has all but the offsets and counts, which follow from the vectors.
struct SampleRow {
  std::vector<float> logits;
  SampleParams params;
  std::vector<int32_t> prompt;
  std::vector<int32_t> output;
  std::vector<LogitBias> biases;
  std::optional<ChainParams> chain;  // CheckSample takes it to do what a plain row does.

  int position() const { return static_cast<int>(prompt.size() + output.size()); }
};

// The logits hold no NaN or positive infinity, and at least one finite value.
absl::Status CheckSample(const SampleRow& row, const SampleResult& result);

}  // namespace baton
