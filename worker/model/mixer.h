// The half of a layer in which tokens see each other: grouped-query or latent attention.
//
// Called by the thread that drives its back end.
#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/latent_ops.h"
#include "worker/model/arena.h"
#include "worker/model/layer_weights.h"
#include "worker/model/projector.h"
#include "worker/model/shapes.h"

namespace baton {

class Mixer {
 public:
  // `spec` is the shard's LocalSpec. The references must outlive it.
  Mixer(const ModelSpec& spec, Backend& backend, Projector& projector, const Shard& shard)
      : spec_(spec),
        backend_(backend),
        projector_(projector),
        repeats_heads_(shard.repeats_heads) {}

  absl::Status Allocate(const DecoderLimits& limits, Arena& arena);

  // Once per step, before its layers.
  void Plan(const Batch& batch);
  // For the norm that writes the input of Run.
  Weight Reader(const MixerWeights& weights) const;
  // Stores the step's tokens in `cache`, and writes this rank's term of the result to `out`.
  void Run(int layer, const MixerWeights& weights, const KvCache& cache, const Matrix& in,
           const Matrix& out);

 private:
  LatentShape latent_shape() const;
  absl::StatusOr<const float*> UploadRopeTable(const RopeSpec& rope, int num_positions,
                                               Arena& arena);
  // These fill attended_ from qkv_.
  void AttendGrouped(int layer, const MixerWeights& weights, const KvCache& cache);
  void AttendLatent(int layer, const MixerWeights& weights, const KvCache& cache, const Matrix& in);
  Matrix ExpandQueries(int layer, const MixerWeights& weights, const Matrix& in);

  const ModelSpec& spec_;
  Backend& backend_;
  Projector& projector_;
  const bool repeats_heads_;

  Batch batch_;
  const float* cos_sin_ = nullptr;
  const float* window_cos_sin_ = nullptr;
  // Each has max_num_tokens rows. Only compressed queries need the last three.
  Matrix qkv_;
  Matrix attended_;
  Matrix compressed_;
  Matrix compressed_normed_;
  Matrix queries_;
};

}  // namespace baton
