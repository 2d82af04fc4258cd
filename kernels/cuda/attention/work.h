// How a step's attention is divided among thread blocks, and the launchers that do it.
//
// A small kernel writes two work lists once per step, longest first, and every layer's attention
// kernels follow them. Their grids depend only on the batch's counts, so graphs can replay them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/stream.h"
#include "kernels/ops.h"

namespace baton::cuda {

// A decode block takes this many query heads of one KV head: the rows of a tensor-core tile.
inline constexpr int kDecodeRows = 16;

// A prefill block takes this many rows. A sequence's rows are its (token, query head of one KV
// head) pairs, so all the heads of a group share each load of keys and values.
inline constexpr int kPrefillRows = 128;

// One share of a decode sequence's keys, for all of its heads.
struct alignas(16) DecodeSplit {
  int32_t cost;  // Keys, for sorting.
  int32_t seq;
  int32_t seq_len;
  int32_t block_table_start;
  int32_t index;
  int32_t count;          // Of the sequence's splits. 0 marks the unused end of the list.
  int32_t first_partial;  // Where split 0 leaves its result, if there are several.
};

// Up to kPrefillRows rows of one sequence, for every KV head.
struct alignas(16) PrefillTile {
  int32_t cost;  // Keys that the last row sees.
  int32_t first_token;
  int32_t query_len;  // 0 marks the unused end of the list.
  int32_t seq_len;
  int32_t block_table_start;
  int32_t first_row;
};

// The geometry of a model's attention on one GPU, and its device memory.
struct AttentionWork {
  int group_size = 0;             // Query heads per KV head.
  uint32_t group_reciprocal = 0;  // 2^31 / group_size, rounded up.
  // Decode blocks that each split takes: one per KV head and kDecodeRows of its query heads.
  int blocks_per_split = 0;
  // Splits that fill the GPU. Long sequences are cut so that a batch has about this many.
  int target_splits = 0;

  // Each list is followed by as much room again, for its unsorted form.
  DecodeSplit* splits = nullptr;
  PrefillTile* tiles = nullptr;
  float* partial_outputs = nullptr;  // [partial][head][head_dim], normalised.
  float* partial_weights = nullptr;  // [partial][head], log2 of the softmax's denominator.
  int32_t* arrivals = nullptr;       // [partial][blocks_per_split]; zero between kernels.

  // row / group_size, without the slow division. Exact while row * group_size < 2^31.
  constexpr int TokenOfRow(uint32_t row) const {
    return static_cast<int>(uint64_t{row} * group_reciprocal >> 31);
  }

  // Upper bounds on the lists' lengths.
  constexpr int MaxSplits(int num_seqs) const { return num_seqs + target_splits; }
  constexpr int MaxTiles(int num_tokens, int num_seqs) const {
    return num_tokens * group_size / kPrefillRows + num_seqs;
  }
  constexpr int MaxTiles(const Batch& batch) const {
    return MaxTiles(batch.num_tokens - batch.num_decode_seqs,
                    batch.num_seqs - batch.num_decode_seqs);
  }
  // A sequence is split only if it is longer than a share, and then in fewer than two per share.
  constexpr int MaxPartials() const { return 2 * target_splits; }
};

void LaunchPlanAttention(const Stream& stream, const Batch& batch, const AttentionWork& work);
void LaunchDecodeAttention(const Stream& stream, const AttentionArgs& args,
                           const AttentionWork& work);
void LaunchPrefillAttention(const Stream& stream, const AttentionArgs& args,
                            const AttentionWork& work);

// The same result as LaunchPrefillAttention, for head size 128 without a cap, on Hopper.
void LaunchPrefillAttentionSm90(const Stream& stream, const AttentionArgs& args,
                                const AttentionWork& work);

}  // namespace baton::cuda
