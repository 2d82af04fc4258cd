#include "worker/model/layer_decoder.h"

#include <utility>

#include "absl/log/check.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"

namespace baton {

absl::StatusOr<std::unique_ptr<LayerDecoder>> LayerDecoder::Create(const ModelSpec& spec,
                                                                   Backend& backend,
                                                                   const DecoderLimits& limits) {
  CHECK_EQ(limits.max_adapters, 0);
  auto decoder = absl::WrapUnique(new LayerDecoder(spec, backend, limits));
  ABSL_RETURN_IF_ERROR(decoder->runner_.Allocate());
  return decoder;
}

LayerDecoder::LayerDecoder(const ModelSpec& spec, Backend& backend, const DecoderLimits& limits)
    : spec_(spec),
      shard_(PlanShard(spec, 0, 1).value()),
      backend_(backend),
      runner_(spec, backend, limits, shard_, /*collective=*/nullptr, /*host=*/nullptr) {}

WeightOrigin LayerDecoder::StartLoading(const Checkpoint& checkpoint) {
  backend_.Synchronize();
  weights_ = {};
  layer_.reset();
  return {spec_, checkpoint, NamesIn(spec_, checkpoint), shard_};
}

absl::Status LayerDecoder::LoadEmbeddings(const Checkpoint& checkpoint) {
  ABSL_ASSIGN_OR_RETURN(weights_, LoadEmbeddingWeights(StartLoading(checkpoint), backend_));
  return absl::OkStatus();
}

absl::Status LayerDecoder::LoadLayer(const Checkpoint& checkpoint, int layer) {
  CHECK(layer >= 0 && layer < spec_.num_layers());
  ABSL_ASSIGN_OR_RETURN(weights_, LoadLayerWeights(StartLoading(checkpoint), layer, backend_));
  ABSL_RETURN_IF_ERROR(runner_.Reserve(layer, weights_.layers[layer]));
  layer_ = layer;
  return absl::OkStatus();
}

void LayerDecoder::Embed(const Batch& batch, const int32_t* token_table,
                         const int32_t* token_indices, const Matrix& hidden) {
  CHECK_GT(weights_.token_embedding.rows, 0);
  runner_.Begin(batch, hidden);
  runner_.Embed(weights_, token_table, token_indices);
}

void LayerDecoder::Run(const Batch& batch, const KvCache& cache, const Matrix& hidden,
                       ProjectionObserver observer) {
  CHECK(layer_.has_value());
  const LayerWeights& weights = weights_.layers[*layer_];
  runner_.projector().set_observer(std::move(observer));
  runner_.Begin(batch, hidden);
  runner_.Run(*layer_, weights, cache);
  runner_.Normalize(weights.mixer.norm, nullptr, hidden.rows);  // Any norm adds the last term.
}

}  // namespace baton
