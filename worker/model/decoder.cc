#include "worker/model/decoder.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"

namespace baton {

absl::StatusOr<std::unique_ptr<Decoder>> Decoder::Load(const ModelSpec& spec,
                                                       const Checkpoint& checkpoint,
                                                       Backend& backend,
                                                       const DecoderLimits& limits) {
  return Load(spec, checkpoint, backend, limits, PlanShard(spec, 0, 1).value(), nullptr);
}

absl::StatusOr<std::unique_ptr<Decoder>> Decoder::Load(
    const ModelSpec& spec, const Checkpoint& checkpoint, Backend& backend,
    const DecoderLimits& limits, const Shard& shard, Collective* collective, Backend* host) {
  const WeightOrigin origin = {.spec = spec,
                               .checkpoint = checkpoint,
                               .names = NamesIn(spec, checkpoint),
                               .shard = shard,
                               .bare_up = limits.max_adapters > 0};
  ABSL_ASSIGN_OR_RETURN(ModelWeights weights, LoadWeights(origin, backend, host));
  auto decoder = absl::WrapUnique(
      new Decoder(spec, backend, limits, shard, collective, host, std::move(weights)));
  ABSL_RETURN_IF_ERROR(decoder->Allocate(spec));
  return decoder;
}

Decoder::Decoder(const ModelSpec& spec, Backend& backend, const DecoderLimits& limits,
                 const Shard& shard, Collective* collective, Backend* host, ModelWeights weights)
    : backend_(backend),
      limits_(limits),
      shard_(shard),
      collective_(collective),
      logit_softcap_(spec.logit_softcap),
      weights_(std::move(weights)),
      runner_(spec, backend, limits, shard, collective, host),
      arena_(backend) {}

absl::Status Decoder::Allocate(const ModelSpec& spec) {
  ABSL_RETURN_IF_ERROR(runner_.Allocate());
  for (int layer = 0; layer < spec.num_layers(); ++layer) {
    ABSL_RETURN_IF_ERROR(runner_.Reserve(layer, weights_.layers[layer]));
  }
  ABSL_ASSIGN_OR_RETURN(hidden_, arena_.Activations(limits_.max_num_tokens, spec.hidden_size));
  const int rows = limits_.max_num_seqs;
  ABSL_ASSIGN_OR_RETURN(logits_, arena_.Floats(rows, spec.vocab_size));
  if (collective_ == nullptr) return absl::OkStatus();
  const int stride = shard_.vocabulary_stride;
  ABSL_ASSIGN_OR_RETURN(own_logits_, arena_.Floats(rows, stride));
  ABSL_ASSIGN_OR_RETURN(gather_scratch_, arena_.Floats(rows, shard_.size * stride));
  return absl::OkStatus();
}

Matrix Decoder::Forward(const Batch& batch, const int32_t* token_table,
                        const int32_t* token_indices, const int32_t* logit_rows, int num_logit_rows,
                        std::span<const KvCache> caches, AdapterTiles tiles) {
  CHECK_LE(num_logit_rows, std::min(limits_.max_num_seqs, batch.num_tokens));
  CHECK_EQ(caches.size(), weights_.layers.size());
  CHECK_LE(tiles.count, limits_.MaxAdapterTiles(batch.num_tokens));
  runner_.projector().set_tiles(tiles);

  runner_.Begin(batch, hidden_.Top(batch.num_tokens));
  runner_.Embed(weights_, token_table, token_indices);
  for (int layer = 0; layer < std::ssize(caches); ++layer) {
    runner_.Run(layer, weights_.layers[layer], caches[layer]);
  }
  const Matrix logits = logits_.Top(num_logit_rows);
  if (num_logit_rows == 0) return logits;
  ComputeLogits(logits, runner_.Normalize(weights_.final_norm, logit_rows, num_logit_rows));
  return logits;
}

void Decoder::ComputeLogits(const Matrix& logits, const Matrix& normed) {
  const Matrix own = {own_logits_.data, DType::kF32, logits.rows, shard_.vocabulary.count};
  backend_.Linear({.out = collective_ == nullptr ? logits : own,
                   .in = normed,
                   .weight = weights_.output,
                   .softcap = logit_softcap_});
  if (collective_ == nullptr) return;
  collective_->AllGather({.out = logits,
                          .in = own,
                          .stride = shard_.vocabulary_stride,
                          .scratch = static_cast<float*>(gather_scratch_.data)});
}

}  // namespace baton
