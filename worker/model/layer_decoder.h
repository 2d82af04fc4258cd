// The decoder one part at a time, for callers that keep the hidden states themselves. Its memory is
// that of one layer, however large the model.
//
//   backend.Prepare(OpShapesOf(spec, limits, dtype));
//   decoder = LayerDecoder::Create(spec, backend, limits);
//   decoder->LoadEmbeddings(checkpoint);  then Embed for each batch;
//   for each layer: decoder->LoadLayer(checkpoint, layer);  then Run for each batch.
//
// One LayerCache(spec, backend.kv_dtype()) serves every layer, if each batch holds whole sequences.
// ModulesOf(NamesIn(spec, checkpoint), ...) names the modules behind each projection.
//
// Called by the thread that drives its back end, which must outlive it. A back end can have only
// one.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/model/layer_runner.h"

namespace baton {

class LayerDecoder {
 public:
  static absl::StatusOr<std::unique_ptr<LayerDecoder>> Create(const ModelSpec& spec,
                                                              Backend& backend,
                                                              const DecoderLimits& limits);

  // Each waits for the stream, and frees the part that was loaded before. The checkpoint may differ
  // from call to call, and is not read afterwards.
  absl::Status LoadEmbeddings(const Checkpoint& checkpoint);
  absl::Status LoadLayer(const Checkpoint& checkpoint, int layer);

  // These only enqueue. `hidden` is device memory of the activation type, [batch.num_tokens,
  // hidden_size]. Embed writes it, where token t is token_table[token_indices[t]].
  void Embed(const Batch& batch, const int32_t* token_table, const int32_t* token_indices,
             const Matrix& hidden);
  // Replaces `hidden` with the layer's output.
  void Run(const Batch& batch, const KvCache& cache, const Matrix& hidden,
           ProjectionObserver observer = nullptr);

 private:
  LayerDecoder(const ModelSpec& spec, Backend& backend, const DecoderLimits& limits);

  // Frees the present part.
  WeightOrigin StartLoading(const Checkpoint& checkpoint);

  const ModelSpec spec_;
  const Shard shard_;
  Backend& backend_;
  LayerRunner runner_;
  ModelWeights weights_;
  std::optional<int> layer_;
};

}  // namespace baton
