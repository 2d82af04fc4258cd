// The kernels of latent attention, in the order in which they run.
//
// They pass their results through one matrix, `absorbed`: [num_tokens][num_heads][kEntryDim]. A
// head's row first holds its query as the cache's entries meet it, and then, in its first
// kLatentDim elements, its weighted sum of latents.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/work.h"
#include "kernels/cuda/stream.h"
#include "kernels/latent_ops.h"

namespace baton::cuda {

inline constexpr int kLatentDim = 512;
inline constexpr int kRotaryDim = 64;
inline constexpr int kEntryDim = kLatentDim + kRotaryDim;

// Stores the tokens in the cache, and writes the rotated end of each row of `absorbed`.
void LaunchLatentStore(const Stream& stream, const LatentAttentionArgs& args,
                       const Matrix& absorbed);

// For each head: its columns of `out` = its columns of `in` * its rows of `weight`, transposed.
// An output's sum has one order, whatever the batch.
struct HeadProductArgs {
  static constexpr int kInMultiple = 32;
  static constexpr int kMaxInSize = 512;
  static constexpr int kOutMultiple = 16;

  Matrix out;
  int out_stride = 0;  // From one head's columns to the next's.
  int out_size = 0;
  Matrix in;
  int in_stride = 0;
  Weight weight;  // [num_heads * out_size, the size of a head's input]
};

// `carveout` is as in LaunchShape.
void LaunchHeadProduct(const Stream& stream, const HeadProductArgs& args, int carveout);

// The rows of the two shapes of attention block. Prompts always take the wide one.
inline constexpr int kNarrowRows = 16;
inline constexpr int kWideRows = 64;

// Few heads leave decoding bound by memory, which two narrow blocks on each SM keep busier.
constexpr int LatentDecodeRows(int num_heads) {
  return num_heads <= 2 * kNarrowRows ? kNarrowRows : kWideRows;
}

// Where a decode sequence's splits have left their results.
struct alignas(8) SplitResults {
  int32_t first_partial;
  int32_t count;  // If 1, it is in `absorbed` already.
};

struct AbsorbedAttentionArgs {
  Matrix absorbed;
  Batch batch;
  KvCache cache;
  float scale = 0;
  AttentionWork work;
  SplitResults* split_results = nullptr;  // [num_decode_seqs]
};

void LaunchAbsorbedAttention(const Stream& stream, const AbsorbedAttentionArgs& args);
// Finishes the decode sequences that were split.
void LaunchMergeSplits(const Stream& stream, const AbsorbedAttentionArgs& args);

}  // namespace baton::cuda
