// Packs how a step's rows of logits are sampled. Pure functions; safe from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/ops.h"
#include "worker/scheduler/sequence.h"

namespace baton {

// Where the ragged arrays start in a step's buffer, in bytes.
struct SamplingLayout {
  size_t biases = 0;
  size_t token_sets = 0;
  size_t chains = 0;
  int num_chains = 0;
  // Token sets that follow the end, and come later than the rest.
  int num_masks = 0;

  size_t end() const { return chains + num_chains * sizeof(ChainParams); }
};

// The most that those arrays take together.
size_t MaxSamplingBytes(int max_num_rows, int vocab_size);

// Writes a SampleParams for each of the plan's samples, and the ragged arrays into `buffer` from
// `offset` on.
SamplingLayout PackSampling(const StepPlan& plan, int row_length, int vocab_size,
                            SampleParams* params, std::byte* buffer, size_t offset);

// Writes the grammar's masks for an entry's draws, or leaves them as they are.
using MaskWriter = absl::FunctionRef<void(const StepEntry& entry, std::span<uint32_t> masks)>;

// Writes the step's masks, in the order of their rows.
void PackMasks(const StepPlan& plan, int vocab_size, MaskWriter write, std::span<uint32_t> masks);

}  // namespace baton
