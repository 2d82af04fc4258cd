// The half of a layer that works on each token alone: dense, or a mixture of experts.
//
// Called by the thread that drives its back end.
#pragma once

#include <cstddef>
#include <optional>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "worker/model/arena.h"
#include "worker/model/host_experts.h"
#include "worker/model/layer_weights.h"
#include "worker/model/projector.h"

namespace baton {

class FeedForward {
 public:
  // `spec` is the shard's LocalSpec. `host` runs the host_experts, and is null if there are none.
  // All four must outlive it.
  FeedForward(const ModelSpec& spec, Backend& backend, Projector& projector, Backend* host);

  absl::Status Allocate(int max_num_tokens, Arena& arena);
  // Before the first Run with these weights.
  absl::Status Reserve(int layer, const FeedForwardWeights& weights);

  // For the norm that writes the input of Run.
  Weight Reader(int layer, const FeedForwardWeights& weights) const;
  // Writes this rank's term of the result to `out`, and may overwrite `in`.
  void Run(int layer, const FeedForwardWeights& weights, const Matrix& in, const Matrix& out);

 private:
  void RunDense(int layer, const FeedForwardWeights& weights, const Matrix& in, const Matrix& out);
  void RunMixture(int layer, const FeedForwardWeights& weights, const Matrix& in,
                  const Matrix& out);

  const ModelSpec& spec_;
  Backend& backend_;
  Projector& projector_;
  std::optional<HostExperts> host_experts_;

  // All have room for max_num_tokens, the first two of the widest feed-forward.
  Matrix up_;
  Matrix activated_;
  std::byte* routes_ = nullptr;
  float* shared_weights_ = nullptr;
  Matrix host_result_;
};

}  // namespace baton
