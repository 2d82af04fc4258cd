#include "worker/model/layer_runner.h"

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {

LayerRunner::LayerRunner(const ModelSpec& spec, Backend& backend, const DecoderLimits& limits,
                         const Shard& shard, Collective* collective, Backend* host)
    : spec_(LocalSpec(spec, shard)),
      backend_(backend),
      limits_(limits),
      first_token_(shard.vocabulary.first),
      collective_(collective),
      arena_(backend),
      projector_(spec_, backend, limits_),
      mixer_(spec_, backend, projector_, shard),
      feed_forward_(spec_, backend, projector_, host) {
  CHECK_EQ(shard.size > 1, collective != nullptr);
  CHECK_EQ(shard.host_experts.count > 0, host != nullptr);
  CHECK(limits.max_num_tokens > 0 && limits.max_num_seqs > 0 && limits.max_model_len > 0);
}

absl::Status LayerRunner::Allocate() {
  if (limits_.max_model_len > spec_.max_context) {
    return absl::InvalidArgumentError(absl::StrCat("max_model_len ", limits_.max_model_len,
                                                   " is more than the model's context of ",
                                                   spec_.max_context, " tokens"));
  }
  const int rows = limits_.max_num_tokens;
  ABSL_ASSIGN_OR_RETURN(delta_, arena_.Activations(rows, spec_.hidden_size));
  ABSL_ASSIGN_OR_RETURN(normed_, arena_.Activations(rows, spec_.hidden_size));
  ABSL_RETURN_IF_ERROR(mixer_.Allocate(limits_, arena_));
  ABSL_RETURN_IF_ERROR(feed_forward_.Allocate(limits_, arena_));
  ABSL_RETURN_IF_ERROR(projector_.Allocate(arena_)) << "lower --max-loras or --max-lora-rank";
  return absl::OkStatus();
}

void LayerRunner::Begin(const Batch& batch, const Matrix& hidden) {
  CHECK(batch.num_tokens <= limits_.max_num_tokens && hidden.rows == batch.num_tokens);
  positions_ = batch.positions;
  hidden_ = hidden;
  pending_ = {};
  pending_gain_ = nullptr;
  mixer_.Plan(batch);
}

void LayerRunner::Embed(const ModelWeights& weights, const int32_t* token_table,
                        const int32_t* token_indices) {
  backend_.Embed({.out = hidden_,
                  .table = weights.token_embedding,
                  .token_table = token_table,
                  .token_indices = token_indices,
                  .position_table = weights.position_embedding,
                  .positions = positions_,
                  .first_token = first_token_,
                  .scale = spec_.embedding_scale});
  if (collective_ != nullptr) collective_->AllReduce(hidden_);
}

void LayerRunner::Run(int layer, const LayerWeights& weights, const KvCache& cache) {
  const Matrix delta = delta_.Top(hidden_.rows);
  AddNormArgs norm = NormArgs(weights.mixer.norm);
  norm.reader = mixer_.Reader(weights.mixer);
  backend_.AddNorm(norm);
  mixer_.Run(layer, weights.mixer, cache, norm.out, delta);
  Defer(weights.mixer.output_norm);

  norm = NormArgs(weights.feed_forward.norm);
  norm.reader = feed_forward_.Reader(layer, weights.feed_forward);
  norm.norm_before_add = spec_.parallel_residual;
  backend_.AddNorm(norm);
  feed_forward_.Run(layer, weights.feed_forward, norm.out, delta);
  Defer(weights.feed_forward.output_norm);
}

Matrix LayerRunner::Normalize(const NormWeights& norm, const int32_t* rows, int num_rows) {
  AddNormArgs args = NormArgs(norm);
  args.out.rows = num_rows;
  args.row_indices = rows;
  backend_.AddNorm(args);
  return args.out;
}

AddNormArgs LayerRunner::NormArgs(const NormWeights& norm) const {
  return {.out = normed_.Top(hidden_.rows),
          .residual = hidden_,
          .delta = pending_,
          .kind = spec_.norm,
          .gain = norm.gain,
          .bias = norm.bias,
          .epsilon = spec_.norm_epsilon,
          .delta_gain = pending_gain_};
}

void LayerRunner::Defer(const NormWeights& output_norm) {
  pending_ = delta_.Top(hidden_.rows);
  pending_gain_ = output_norm.gain;
  if (collective_ != nullptr) collective_->AllReduce(pending_);
}

}  // namespace baton
