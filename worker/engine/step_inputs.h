// Packs all that the device needs to know about a step into one buffer, so that one copy carries
// it. Pure functions; safe from any thread.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/ops.h"
#include "worker/engine/step_sampling.h"
#include "worker/model/decoder.h"
#include "worker/scheduler/sequence.h"

namespace baton {

// The sizes of a step, padding included.
struct StepShape {
  int num_tokens = 0;
  int num_seqs = 0;
  int num_decode_seqs = 0;
  int num_logit_rows = 0;
  int num_adapter_tiles = 0;

  static StepShape Of(const StepPlan& plan);
  // One token, and one row of logits, for each sequence.
  static StepShape Decode(int num_seqs, int num_adapter_tiles) {
    return {num_seqs, num_seqs, num_seqs, num_seqs, num_adapter_tiles};
  }
};

// Where each array starts, in bytes. It depends on the shape alone, so a graph may keep the
// addresses. The block tables are ragged, so they come last, and a SamplingLayout after them.
struct StepLayout {
  explicit StepLayout(const StepShape& shape);

  size_t token_indices = 0;
  size_t positions = 0;
  size_t slots = 0;
  size_t query_starts = 0;
  size_t seq_lens = 0;
  size_t block_table_starts = 0;
  size_t logit_rows = 0;
  size_t sample_params = 0;
  size_t adapter_tiles = 0;
  size_t block_tables = 0;
};

template <typename T>
T* ArrayAt(void* buffer, size_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(buffer) + offset);
}

// The size of a buffer that holds any step within these limits.
size_t MaxStepBytes(const DecoderLimits& limits, int vocab_size);

// Writes a step that has just been planned into host memory. `shape` is the plan's own or, if all
// its entries have one token besides their drafts, a Decode of at least as many tokens. Row r of
// the token table starts at r * row_length. The step ends where its sampling does.
SamplingLayout PackStep(const StepPlan& plan, const StepShape& shape, int row_length,
                        int vocab_size, void* buffer);

// The batch inside a packed buffer, or inside a copy of it.
Batch BatchAt(void* buffer, const StepShape& shape);

}  // namespace baton
