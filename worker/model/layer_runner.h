// Runs layers over a step's hidden states: the norms, and between them the mixer and the
// feed-forward. It holds the activations, and is handed each layer's weights.
//
// Called by the thread that drives its back end, which must outlive it.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/collective.h"
#include "worker/model/arena.h"
#include "worker/model/feed_forward.h"
#include "worker/model/mixer.h"
#include "worker/model/projector.h"
#include "worker/model/shapes.h"
#include "worker/model/weights.h"

namespace baton {

class LayerRunner {
 public:
  // `spec` is the whole model's. `collective` is null in a group of one, and `host` if the shard
  // has no host_experts.
  LayerRunner(const ModelSpec& spec, Backend& backend, const DecoderLimits& limits,
              const Shard& shard, Collective* collective, Backend* host);
  LayerRunner(const LayerRunner&) = delete;
  LayerRunner& operator=(const LayerRunner&) = delete;

  absl::Status Allocate();
  // Before the first Run with these weights, which must then stay where they are.
  absl::Status Reserve(int layer, const LayerWeights& weights) {
    return feed_forward_.Reserve(layer, weights.feed_forward);
  }

  Projector& projector() { return projector_; }
  FeedForward& feed_forward() { return feed_forward_; }

  // The rest only enqueues. A step starts here, with its hidden states in `hidden`.
  void Begin(const Batch& batch, const Matrix& hidden);
  // Sets the hidden states. Token t is token_table[token_indices[t]].
  void Embed(const ModelWeights& weights, const int32_t* token_table, const int32_t* token_indices);
  // The layer's last term is left for the next norm to add, which Run and Normalize both do.
  void Run(int layer, const LayerWeights& weights, const KvCache& cache);
  // Returns the norms of `num_rows` of the hidden states, which `rows` lists. If it is null they
  // are all, and the hidden states are complete afterwards.
  Matrix Normalize(const NormWeights& norm, const int32_t* rows, int num_rows);

 private:
  AddNormArgs NormArgs(const NormWeights& norm) const;
  // Takes this rank's term of a result in delta_, and makes the whole of it pending.
  void Defer(const NormWeights& output_norm);

  const ModelSpec spec_;  // The shard's LocalSpec.
  Backend& backend_;
  const DecoderLimits limits_;
  const int first_token_;
  Collective* const collective_;

  Arena arena_;
  Projector projector_;
  Mixer mixer_;
  FeedForward feed_forward_;
  Matrix delta_;
  Matrix normed_;

  // Of the present step.
  const int32_t* positions_ = nullptr;
  Matrix hidden_;
  Matrix pending_;
  const float* pending_gain_ = nullptr;
};

}  // namespace baton
