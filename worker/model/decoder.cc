#include "worker/model/decoder.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/model/rope.h"

namespace baton {
namespace {

// The table of a long context has tens of megabytes, so the host makes it a piece at a time.
constexpr int kRopePositionsPerCopy = 2048;

LinearArgs LinearOf(const Matrix& out, const Matrix& in, const LinearWeights& linear) {
  return {.out = out, .in = in, .weight = linear.weight, .bias = linear.bias};
}

// For an input that was written with this projection as its reader.
LinearArgs PreparedLinear(const Matrix& out, const Matrix& in, const LinearWeights& linear) {
  LinearArgs args = LinearOf(out, in, linear);
  args.in_is_prepared = true;
  return args;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Decoder>> Decoder::Load(const ModelSpec& spec,
                                                       const Checkpoint& checkpoint,
                                                       Backend& backend,
                                                       const DecoderLimits& limits) {
  return Load(spec, checkpoint, backend, limits, PlanShard(spec, 0, 1).value(), nullptr);
}

absl::StatusOr<std::unique_ptr<Decoder>> Decoder::Load(const ModelSpec& spec,
                                                       const Checkpoint& checkpoint,
                                                       Backend& backend,
                                                       const DecoderLimits& limits,
                                                       const Shard& shard, Collective* collective) {
  CHECK_EQ(shard.size > 1, collective != nullptr);
  CHECK(limits.max_num_tokens > 0 && limits.max_num_seqs > 0 && limits.max_model_len > 0);
  if (limits.max_model_len > spec.max_context) {
    return absl::InvalidArgumentError(absl::StrCat("max_model_len ", limits.max_model_len,
                                                   " is more than the model's context of ",
                                                   spec.max_context, " tokens"));
  }
  ABSL_ASSIGN_OR_RETURN(ModelWeights weights, LoadWeights(spec, checkpoint, backend, shard,
                                                          /*bare_up=*/limits.max_adapters > 0));
  auto decoder = absl::WrapUnique(
      new Decoder(LocalSpec(spec, shard), backend, limits, shard, collective, std::move(weights)));
  ABSL_RETURN_IF_ERROR(decoder->AllocateActivations());
  ABSL_RETURN_IF_ERROR(decoder->AllocateSlots()) << "lower --max-loras or --max-lora-rank";
  ABSL_RETURN_IF_ERROR(decoder->UploadRopeTable());
  return decoder;
}

Decoder::Decoder(ModelSpec spec, Backend& backend, const DecoderLimits& limits, const Shard& shard,
                 Collective* collective, ModelWeights weights)
    : spec_(std::move(spec)),
      backend_(backend),
      limits_(limits),
      shard_(shard),
      collective_(collective),
      weights_(std::move(weights)) {}

absl::Status Decoder::AllocateActivations() {
  const auto activations = [this](int cols) {
    return Matrix{nullptr, backend_.activation_dtype(), limits_.max_num_tokens, cols};
  };
  residual_ = delta_ = normed_ = activations(spec_.hidden_size);
  qkv_ = activations(spec_.qkv_size());
  attended_ = activations(spec_.query_size());
  up_ = activations(spec_.up_size());
  activated_ = activations(spec_.intermediate_size);
  const auto logits = [this](int cols) {
    return Matrix{nullptr, DType::kF32, limits_.max_num_seqs, cols};
  };
  logits_ = logits(spec_.vocab_size);
  if (collective_ != nullptr) {
    own_logits_ = logits(shard_.vocabulary_stride);
    gather_scratch_ = logits(shard_.size * shard_.vocabulary_stride);
  }
  for (Matrix* matrix : {&residual_, &delta_, &normed_, &qkv_, &attended_, &up_, &activated_,
                         &logits_, &own_logits_, &gather_scratch_}) {
    if (matrix->size_bytes() == 0) continue;
    ABSL_ASSIGN_OR_RETURN(storage_.emplace_back(), backend_.Allocate(matrix->size_bytes()));
    matrix->data = storage_.back().get();
  }
  return absl::OkStatus();
}

absl::Status Decoder::AllocateSlots() {
  if (limits_.max_adapters == 0) return absl::OkStatus();
  adapt_.max_rank = limits_.max_adapter_rank;
  adapt_.slot_bytes = SlotBytes(spec_, backend_.activation_dtype(), adapt_.max_rank);
  ABSL_ASSIGN_OR_RETURN(storage_.emplace_back(),
                        backend_.Allocate(limits_.max_adapters * adapt_.slot_bytes));
  adapt_.slots = slots_ = static_cast<std::byte*>(storage_.back().get());
  // The warm-up runs on the first slot.
  backend_.Zero(slots_, SlotHeaderBytes(spec_));

  const int num_tiles = limits_.MaxAdapterTiles(limits_.max_num_tokens);
  size_t scratch_bytes = 0;
  for (const Projection projection : kProjections) {
    const ProjectionShape shape = ShapeOf(spec_, projection);
    scratch_bytes = std::max(scratch_bytes, AdaptScratchBytes(num_tiles, shape.num_parts,
                                                              adapt_.max_rank, shape.inputs));
  }
  ABSL_ASSIGN_OR_RETURN(storage_.emplace_back(), backend_.Allocate(scratch_bytes));
  adapt_.scratch = static_cast<float*>(storage_.back().get());
  return absl::OkStatus();
}

void Decoder::FillSlot(int slot, std::string_view image) {
  CHECK(slot >= 0 && slot < limits_.max_adapters && image.size() <= adapt_.slot_bytes);
  backend_.CopyToDevice(slots_ + slot * adapt_.slot_bytes, image.data(), image.size());
}

absl::Status Decoder::UploadRopeTable() {
  if (spec_.rope.inverse_frequencies.empty()) return absl::OkStatus();
  const size_t row_size = spec_.head_dim;
  ABSL_ASSIGN_OR_RETURN(storage_.emplace_back(),
                        backend_.Allocate(limits_.max_model_len * row_size * sizeof(float)));
  auto* table = static_cast<float*>(storage_.back().get());
  for (int first = 0; first < limits_.max_model_len; first += kRopePositionsPerCopy) {
    const int count = std::min(kRopePositionsPerCopy, limits_.max_model_len - first);
    const std::vector<float> rows = RopeTable(spec_.rope, first, count);
    backend_.CopyToDevice(table + first * row_size, rows.data(), rows.size() * sizeof(float));
    backend_.Synchronize();
  }
  cos_sin_ = table;
  return absl::OkStatus();
}

Matrix Decoder::Forward(const Batch& batch, const int32_t* token_table,
                        const int32_t* token_indices, const int32_t* logit_rows, int num_logit_rows,
                        std::span<const KvCache> caches, AdapterTiles tiles) {
  CHECK_LE(batch.num_tokens, limits_.max_num_tokens);
  CHECK_LE(num_logit_rows, std::min(limits_.max_num_seqs, batch.num_tokens));
  CHECK_EQ(caches.size(), spec_.layers.size());
  CHECK_LE(tiles.count, limits_.MaxAdapterTiles(batch.num_tokens));
  adapt_.tiles = tiles;

  backend_.PlanAttention(batch);
  backend_.Embed({.out = residual_.Top(batch.num_tokens),
                  .table = weights_.token_embedding,
                  .token_table = token_table,
                  .token_indices = token_indices,
                  .position_table = weights_.position_embedding,
                  .positions = batch.positions,
                  .first_token = shard_.vocabulary.first});
  SumOverRanks(residual_.Top(batch.num_tokens));
  for (int layer = 0; layer < spec_.num_layers(); ++layer) {
    Attend(layer, batch, caches[layer]);
    SumOverRanks(delta_.Top(batch.num_tokens));
    FeedForward(layer, batch.num_tokens);
    SumOverRanks(delta_.Top(batch.num_tokens));
  }

  const Matrix logits = logits_.Top(num_logit_rows);
  if (num_logit_rows == 0) return logits;
  AddNormArgs norm = NormArgs(weights_.final_norm, batch.num_tokens);
  norm.out = normed_.Top(num_logit_rows);
  norm.row_indices = logit_rows;
  backend_.AddNorm(norm);
  ComputeLogits(logits, norm.out);
  return logits;
}

void Decoder::Attend(int layer, const Batch& batch, const KvCache& cache) {
  const LayerWeights& weights = weights_.layers[layer];
  const Matrix qkv = qkv_.Top(batch.num_tokens);
  const Matrix attended = attended_.Top(batch.num_tokens);

  AddNormArgs norm = NormArgs(weights.attention_norm, batch.num_tokens);
  if (layer == 0) norm.delta = {};  // Nothing has been added to the embeddings yet.
  norm.reader = ReaderOf(weights.qkv);
  backend_.AddNorm(norm);
  Project(layer, Projection::kQkv, PreparedLinear(qkv, norm.out, weights.qkv));
  backend_.RopeStore({.qkv = qkv,
                      .batch = batch,
                      .cache = cache,
                      .num_heads = spec_.num_heads,
                      .cos_sin = cos_sin_,
                      .query_gain = weights.query_norm.gain,
                      .key_gain = weights.key_norm.gain,
                      .epsilon = spec_.norm_epsilon});
  const Matrix delta = delta_.Top(batch.num_tokens);
  if (shard_.repeats_heads) return backend_.Zero(delta.data, delta.size_bytes());
  backend_.Attention({.out = attended,
                      .qkv = qkv,
                      .batch = batch,
                      .cache = cache,
                      .num_heads = spec_.num_heads,
                      .scale = spec_.layers[layer].attention_scale,
                      .sliding_window = spec_.layers[layer].sliding_window});
  Project(layer, Projection::kAttentionOutput, LinearOf(delta, attended, weights.attention_output));
}

void Decoder::FeedForward(int layer, int num_tokens) {
  const LayerWeights& weights = weights_.layers[layer];
  AddNormArgs norm = NormArgs(weights.feed_forward_norm, num_tokens);
  norm.reader = ReaderOf(weights.up);
  backend_.AddNorm(norm);

  const Matrix activated = activated_.Top(num_tokens);
  // Also in a step without adapters, so that a token's result does not depend on its batch.
  if (limits_.max_adapters > 0) {
    const Matrix up = up_.Top(num_tokens);
    Project(layer, Projection::kUp, LinearOf(up, norm.out, weights.up));
    backend_.Activate({.out = activated, .in = up, .activation = spec_.activation});
  } else {
    LinearArgs up = PreparedLinear(activated, norm.out, weights.up);
    up.activation = spec_.activation;
    up.gated = spec_.gated();
    up.scratch = up_.data;
    up.reader = weights.down.weight;
    backend_.Linear(up);
  }
  Project(layer, Projection::kDown,
          PreparedLinear(delta_.Top(num_tokens), activated, weights.down));
}

// Adapters need the input as it is, and not only in the form that the weight's kernel wants.
Weight Decoder::ReaderOf(const LinearWeights& linear) const {
  return limits_.max_adapters > 0 ? Weight() : linear.weight;
}

void Decoder::Project(int layer, Projection projection, LinearArgs args) {
  if (limits_.max_adapters > 0) args.in_is_prepared = false;
  backend_.Linear(args);
  if (adapt_.tiles.count == 0) return;
  adapt_.out = args.out;
  adapt_.in = args.in;
  adapt_.part_cols = ShapeOf(spec_, projection).outputs;
  adapt_.site = SiteIndex(layer, projection);
  backend_.Adapt(adapt_);
}

void Decoder::ComputeLogits(const Matrix& logits, const Matrix& normed) {
  if (collective_ == nullptr) {
    return backend_.Linear({.out = logits, .in = normed, .weight = weights_.output});
  }
  const Matrix own = {own_logits_.data, DType::kF32, logits.rows, shard_.vocabulary.count};
  backend_.Linear({.out = own, .in = normed, .weight = weights_.output});
  collective_->AllGather({.out = logits,
                          .in = own,
                          .stride = shard_.vocabulary_stride,
                          .scratch = static_cast<float*>(gather_scratch_.data)});
}

void Decoder::SumOverRanks(const Matrix& matrix) {
  if (collective_ != nullptr) collective_->AllReduce(matrix);
}

AddNormArgs Decoder::NormArgs(const NormWeights& norm, int num_tokens) const {
  return {.out = normed_.Top(num_tokens),
          .residual = residual_.Top(num_tokens),
          .delta = delta_.Top(num_tokens),
          .kind = spec_.norm,
          .gain = norm.gain,
          .bias = norm.bias,
          .epsilon = spec_.norm_epsilon};
}

}  // namespace baton
