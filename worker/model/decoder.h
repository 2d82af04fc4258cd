// The one transformer decoder, which runs every family on every back end.
//
// Called by the thread that drives its back end, which must outlive it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/collective.h"
#include "kernels/kv_layout.h"
#include "kernels/ops.h"
#include "kernels/tensor.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/model/adapter.h"
#include "worker/model/arena.h"
#include "worker/model/layer_runner.h"
#include "worker/model/model_spec.h"
#include "worker/model/shapes.h"
#include "worker/model/shard.h"
#include "worker/model/weights.h"

namespace baton {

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
  // is null if the group has one rank. `host` is a prepared CPU back end for the shard's
  // host_experts, and null without any. It must outlive the decoder too, and have no other caller.
  static absl::StatusOr<std::unique_ptr<Decoder>> Load(const ModelSpec& spec,
                                                       const Checkpoint& checkpoint,
                                                       Backend& backend,
                                                       const DecoderLimits& limits,
                                                       const Shard& shard, Collective* collective,
                                                       Backend* host = nullptr);

  // Enqueues one step and nothing else, so it can be captured as a graph. Token t of the batch is
  // token_table[token_indices[t]]; its keys and values go into `caches`, one for each layer.
  // Returns float logits, [num_logit_rows, vocab_size], of the tokens that `logit_rows` lists. They
  // are always at the same address, and last until the next step. The pointers are device memory,
  // and num_logit_rows may be 0. The ranks of a group run the same steps, and get the same logits.
  Matrix Forward(const Batch& batch, const int32_t* token_table, const int32_t* token_indices,
                 const int32_t* logit_rows, int num_logit_rows, std::span<const KvCache> caches,
                 AdapterTiles tiles = {});

  // Enqueues the copy of this rank's image of an adapter.
  void FillSlot(int slot, std::string_view image) { runner_.projector().FillSlot(slot, image); }

  // While they are paused, steps give wrong results at once. For a warm-up, from which the CPU
  // gains nothing. No step may be in flight.
  void PauseHostExperts(bool paused) { runner_.feed_forward().PauseHostExperts(paused); }

  // Device memory that the weights take, and host memory that the host_experts take.
  size_t weight_bytes() const { return weights_.storage.size_bytes; }
  size_t host_weight_bytes() const { return weights_.host_storage.size_bytes; }

 private:
  Decoder(const ModelSpec& spec, Backend& backend, const DecoderLimits& limits, const Shard& shard,
          Collective* collective, Backend* host, ModelWeights weights);

  absl::Status Allocate(const ModelSpec& spec);
  void ComputeLogits(const Matrix& logits, const Matrix& normed);

  Backend& backend_;
  const DecoderLimits limits_;
  const Shard shard_;
  Collective* const collective_;
  const float logit_softcap_;
  const ModelWeights weights_;

  LayerRunner runner_;
  Arena arena_;
  Matrix hidden_;  // Has max_num_tokens rows.
  // These have max_num_seqs rows, and only a group has the last two.
  Matrix logits_;
  Matrix own_logits_;
  Matrix gather_scratch_;
};

}  // namespace baton
