#include "worker/model/mixer.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "worker/model/rope.h"

namespace baton {
namespace {

// The table of a long context has tens of megabytes, so the host makes it a piece at a time.
constexpr int kRopePositionsPerCopy = 2048;

}  // namespace

absl::Status Mixer::Allocate(const DecoderLimits& limits, Arena& arena) {
  if (spec_.is_latent()) {
    if (backend_.latent_ops() == nullptr) {
      return absl::UnimplementedError("this back end has no latent attention");
    }
    ABSL_RETURN_IF_ERROR(backend_.latent_ops()->Prepare(latent_shape()));
  }
  const int rows = limits.max_num_tokens;
  ABSL_ASSIGN_OR_RETURN(qkv_, arena.Activations(rows, spec_.qkv_size()));
  ABSL_ASSIGN_OR_RETURN(attended_, arena.Activations(rows, spec_.attended_size()));
  if (const int rank = spec_.latent.query_rank; rank > 0) {
    ABSL_ASSIGN_OR_RETURN(compressed_, arena.Activations(rows, rank));
    ABSL_ASSIGN_OR_RETURN(compressed_normed_, arena.Activations(rows, rank));
    ABSL_ASSIGN_OR_RETURN(queries_, arena.Activations(rows, spec_.query_size()));
  }
  ABSL_ASSIGN_OR_RETURN(cos_sin_, UploadRopeTable(spec_.rope, limits.max_model_len, arena));
  ABSL_ASSIGN_OR_RETURN(window_cos_sin_,
                        UploadRopeTable(spec_.window_rope, limits.max_model_len, arena));
  if (window_cos_sin_ == nullptr) window_cos_sin_ = cos_sin_;
  return absl::OkStatus();
}

absl::StatusOr<const float*> Mixer::UploadRopeTable(const RopeSpec& rope, int num_positions,
                                                    Arena& arena) {
  const size_t row_size = rope.rotary_dim();
  if (row_size == 0) return nullptr;
  ABSL_ASSIGN_OR_RETURN(float* table, arena.Array<float>(num_positions * row_size));
  for (int first = 0; first < num_positions; first += kRopePositionsPerCopy) {
    const int count = std::min(kRopePositionsPerCopy, num_positions - first);
    const std::vector<float> rows = RopeTable(rope, first, count);
    backend_.CopyToDevice(table + first * row_size, rows.data(), rows.size() * sizeof(float));
    backend_.Synchronize();
  }
  return table;
}

LatentShape Mixer::latent_shape() const {
  return {.num_heads = spec_.num_heads,
          .latent_dim = spec_.latent.latent_dim,
          .rotary_dim = spec_.rope.rotary_dim(),
          .key_dim = spec_.latent.key_dim,
          .value_dim = spec_.latent.value_dim};
}

void Mixer::Plan(const Batch& batch) {
  batch_ = batch;
  if (spec_.is_latent()) return backend_.latent_ops()->Plan(batch);
  backend_.PlanAttention(batch);
}

// With compressed queries the input has two readers.
Weight Mixer::Reader(const MixerWeights& weights) const {
  return spec_.latent.query_rank > 0 ? Weight() : projector_.ReaderOf(weights.qkv);
}

void Mixer::Run(int layer, const MixerWeights& weights, const KvCache& cache, const Matrix& in,
                const Matrix& out) {
  LinearArgs qkv = LinearOf(qkv_.Top(in.rows), in, weights.qkv);
  qkv.in_is_prepared = spec_.latent.query_rank == 0;
  projector_.Project(layer, Projection::kQkv, qkv);
  if (spec_.is_latent()) {
    AttendLatent(layer, weights, cache, in);
  } else {
    AttendGrouped(layer, weights, cache);
  }
  if (repeats_heads_) return backend_.Zero(out.data, out.size_bytes());
  projector_.Project(layer, Projection::kAttentionOutput,
                     LinearOf(out, attended_.Top(in.rows), weights.output));
}

void Mixer::AttendGrouped(int layer, const MixerWeights& weights, const KvCache& cache) {
  const LayerSpec& own = spec_.layers[layer];
  const Matrix qkv = qkv_.Top(batch_.num_tokens);
  const int rotary_dim = spec_.rope.rotary_dim();
  backend_.RopeStore({.qkv = qkv,
                      .batch = batch_,
                      .cache = cache,
                      .num_heads = spec_.num_heads,
                      .cos_sin = own.sliding_window > 0 ? window_cos_sin_ : cos_sin_,
                      .query_gain = weights.query_norm.gain,
                      .key_gain = weights.key_norm.gain,
                      .epsilon = spec_.norm_epsilon,
                      .rotary_dim = rotary_dim == spec_.head_dim ? 0 : rotary_dim});
  if (repeats_heads_) return;
  backend_.Attention({.out = attended_.Top(batch_.num_tokens),
                      .qkv = qkv,
                      .batch = batch_,
                      .cache = cache,
                      .num_heads = spec_.num_heads,
                      .scale = own.attention_scale,
                      .sliding_window = own.sliding_window,
                      .softcap = spec_.attention_softcap});
}

void Mixer::AttendLatent(int layer, const MixerWeights& weights, const KvCache& cache,
                         const Matrix& in) {
  const Matrix qkv = qkv_.Top(in.rows);
  const Matrix queries = spec_.latent.query_rank > 0 ? ExpandQueries(layer, weights, in) : qkv;
  backend_.latent_ops()->Attend({.out = attended_.Top(in.rows),
                                 .queries = queries,
                                 .latents = qkv,
                                 .latent_col = qkv.cols - spec_.head_dim,
                                 .batch = batch_,
                                 .cache = cache,
                                 .shape = latent_shape(),
                                 .key_up = weights.key_up,
                                 .value_up = weights.value_up,
                                 .latent_gain = weights.key_norm.gain,
                                 .epsilon = spec_.latent.epsilon,
                                 .cos_sin = cos_sin_,
                                 .scale = spec_.layers[layer].attention_scale});
}

Matrix Mixer::ExpandQueries(int layer, const MixerWeights& weights, const Matrix& in) {
  const Matrix compressed = compressed_.Top(in.rows);
  const Matrix normed = compressed_normed_.Top(in.rows);
  const Matrix queries = queries_.Top(in.rows);
  projector_.Project(layer, Projection::kQueryDown, LinearOf(compressed, in, weights.query_down));
  backend_.AddNorm({.out = normed,
                    .residual = compressed,
                    .gain = weights.query_norm.gain,
                    .epsilon = spec_.latent.epsilon,
                    .reader = projector_.ReaderOf(weights.query_up)});
  projector_.Project(layer, Projection::kQueryUp,
                     PreparedLinear(queries, normed, weights.query_up));
  return queries;
}

}  // namespace baton
