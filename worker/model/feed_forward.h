// The half of a layer that works on each token alone: dense, or a mixture of experts.
//
// Called by the thread that drives its back end.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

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

  absl::Status Allocate(const DecoderLimits& limits, Arena& arena);
  // Before the first Run with these weights.
  absl::Status Reserve(int layer, const FeedForwardWeights& weights);

  void PauseHostExperts(bool paused) {
    if (host_experts_) host_experts_->set_paused(paused);
  }

  // For the norm that writes the input of Run.
  Weight Reader(int layer, const FeedForwardWeights& weights) const;
  // Writes this rank's term of the result to `out`, and may overwrite `in`.
  void Run(int layer, const FeedForwardWeights& weights, const Matrix& in, const Matrix& out);

 private:
  void RunDense(int layer, const FeedForwardWeights& weights, const Matrix& in, const Matrix& out);
  void RunMixture(int layer, const FeedForwardWeights& weights, const Matrix& in,
                  const Matrix& out);
  // `experts` are the device's own, and the shared expert has not run yet.
  void RunBesideHost(int layer, const FeedForwardWeights& weights, ExpertsArgs experts);

  const ModelSpec& spec_;
  Backend& backend_;
  Projector& projector_;
  std::optional<HostExperts> host_experts_;
  // From so many tokens on, the device fetches the CPU's experts and runs them itself; 0 is never.
  // It can for the layers that have a loan.
  int min_borrowing_tokens_ = 0;
  std::vector<std::shared_ptr<void>> loans_;

  // All have room for max_num_tokens, the first two of the widest feed-forward.
  Matrix up_;
  Matrix activated_;
  std::byte* routes_ = nullptr;
  float* shared_weights_ = nullptr;
  Matrix host_result_;
};

}  // namespace baton
