// The one transformer decoder, which runs every family on every back end.
//
// Called by the thread that drives its back end, which must outlive it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/collective.h"
#include "kernels/kv_layout.h"
#include "kernels/ops.h"
#include "kernels/tensor.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/model/adapter.h"
#include "worker/model/model_spec.h"
#include "worker/model/shard.h"
#include "worker/model/weights.h"

namespace baton {

// The largest step that Forward will be given.
struct DecoderLimits {
  int max_num_tokens = 0;
  int max_num_seqs = 0;      // Also the most rows of logits.
  int max_model_len = 0;     // At most the spec's max_context.
  int max_adapters = 0;      // Slots on the device.
  int max_adapter_rank = 0;  // A multiple of kAdapterRankStep.

  // The most that a step of so many tokens has.
  int MaxAdapterTiles(int num_tokens) const {
    return max_adapters == 0 ? 0
                             : std::min(num_tokens, max_adapters + num_tokens / kAdapterTileTokens);
  }
};

class Decoder {
 public:
  // Loads the weights, and allocates all that Forward needs. Every tensor is checked before the
  // first allocation. `backend` is already prepared. `checkpoint` may be closed as soon as this
  // returns.
  static absl::StatusOr<std::unique_ptr<Decoder>> Load(const ModelSpec& spec,
                                                       const Checkpoint& checkpoint,
                                                       Backend& backend,
                                                       const DecoderLimits& limits);

  // The same for one rank of a group. `spec` is the whole model's, and `backend` is prepared for
  // the LocalSpec. `collective` must outlive the decoder and have joined before the first step; it
  // is null if the group has one rank.
  static absl::StatusOr<std::unique_ptr<Decoder>> Load(const ModelSpec& spec,
                                                       const Checkpoint& checkpoint,
                                                       Backend& backend,
                                                       const DecoderLimits& limits,
                                                       const Shard& shard, Collective* collective);

  // Enqueues one step and nothing else, so it can be captured as a graph. Token t of the batch is
  // token_table[token_indices[t]]; its keys and values go into `caches`, one for each layer.
  // Returns float logits, [num_logit_rows, vocab_size], of the tokens that `logit_rows` lists. They
  // are always at the same address, and last until the next step. The pointers are device memory,
  // and num_logit_rows may be 0. The ranks of a group run the same steps, and get the same logits.
  Matrix Forward(const Batch& batch, const int32_t* token_table, const int32_t* token_indices,
                 const int32_t* logit_rows, int num_logit_rows, std::span<const KvCache> caches,
                 AdapterTiles tiles = {});

  // Enqueues the copy of this rank's image of an adapter.
  void FillSlot(int slot, std::string_view image);

  // Device memory that the weights take.
  size_t weight_bytes() const { return weights_.size_bytes; }

 private:
  Decoder(ModelSpec spec, Backend& backend, const DecoderLimits& limits, const Shard& shard,
          Collective* collective, ModelWeights weights);

  absl::Status AllocateActivations();
  absl::Status AllocateSlots();
  absl::Status UploadRopeTable();

  // The two halves of a layer. Each folds delta_ into residual_, and leaves this rank's term of its
  // result in delta_.
  void Attend(int layer, const Batch& batch, const KvCache& cache);
  void FeedForward(int layer, int num_tokens);
  // A Linear, and what adapters add to it.
  void Project(int layer, Projection projection, LinearArgs args);
  // For the op that writes a projection's input.
  Weight ReaderOf(const LinearWeights& linear) const;
  void ComputeLogits(const Matrix& logits, const Matrix& normed);
  void SumOverRanks(const Matrix& matrix);
  AddNormArgs NormArgs(const NormWeights& norm, int num_tokens) const;

  const ModelSpec spec_;  // The shard's LocalSpec.
  Backend& backend_;
  const DecoderLimits limits_;
  const Shard shard_;
  Collective* const collective_;
  const ModelWeights weights_;

  std::vector<Buffer> storage_;  // Of everything below.
  const float* cos_sin_ = nullptr;
  // Each has max_num_tokens rows.
  Matrix residual_;
  Matrix delta_;
  Matrix normed_;
  Matrix qkv_;
  Matrix attended_;
  Matrix up_;
  Matrix activated_;
  // These have max_num_seqs rows, and only a group has the last two.
  Matrix logits_;
  Matrix own_logits_;
  Matrix gather_scratch_;
  // What all Adapt ops of the present step have in common.
  AdaptArgs adapt_;
  std::byte* slots_ = nullptr;
};

}  // namespace baton
