#include "worker/model/weights.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "worker/model/modules.h"

namespace baton {
namespace {

bool AreEqual(const QuantizedMatrix& a, const QuantizedMatrix& b) {
  if (a.encoding() != b.encoding() || a.cols() != b.cols() ||
      !std::ranges::equal(a.input_columns(), b.input_columns())) {
    return false;
  }
  const auto terms = [](const UnpackedRows& rows) {
    return std::tie(rows.codes, rows.scales, rows.offsets, rows.block_scales, rows.block_mins,
                    rows.row_scales);
  };
  UnpackedRows row_of_a;
  UnpackedRows row_of_b;
  for (int row = 0; row < a.rows(); ++row) {
    a.Unpack({row, 1}, {0, a.cols()}, row_of_a);
    b.Unpack({row, 1}, {0, b.cols()}, row_of_b);
    if (terms(row_of_a) != terms(row_of_b)) return false;
  }
  return true;
}

// Tables have the same shape, and plain ones are contiguous.
bool AreEqualTables(const WeightPart& a, const WeightPart& b) {
  if (a.quantized != nullptr || b.quantized != nullptr) {
    return a.quantized != nullptr && b.quantized != nullptr && AreEqual(*a.quantized, *b.quantized);
  }
  const size_t bytes = a.rows * a.row_stride * SizeOf(a.dtype);
  return a.dtype == b.dtype && (a.data == b.data || std::memcmp(a.data, b.data, bytes) == 0);
}

class WeightLoader {
 public:
  explicit WeightLoader(const WeightOrigin& origin)
      : origin_(origin),
        spec_(origin.spec),
        names_(origin.names),
        plan_(origin.checkpoint),
        host_plan_(origin.checkpoint) {
    weights_.layers.resize(spec_.num_layers());
  }

  absl::Status PlanAll() {
    ABSL_RETURN_IF_ERROR(PlanEmbeddings());
    ABSL_RETURN_IF_ERROR(PlanOutput());
    for (int layer = 0; layer < spec_.num_layers(); ++layer) {
      ABSL_RETURN_IF_ERROR(PlanOneLayer(layer));
    }
    return PlanNorm(spec_, names_.base_prefix + names_.final_norm, spec_.hidden_size, plan_,
                    weights_.final_norm);
  }

  // The ranks' embeddings are added up, so that of the position is rank 0's alone.
  absl::Status PlanEmbeddings() {
    if (!names_.position_embedding.empty() && origin_.shard.rank == 0) {
      const Axis rows = {spec_.position_offset + spec_.max_context,
                         {spec_.position_offset, spec_.max_context}};
      ABSL_ASSIGN_OR_RETURN(const WeightPart positions,
                            FindTable(names_.base_prefix + names_.position_embedding, rows));
      PlanTable(positions, /*is_embedding=*/true, weights_.position_embedding);
    }
    ABSL_ASSIGN_OR_RETURN(embedding_, FindTable(EmbeddingName(), tokens()));
    PlanTable(embedding_, /*is_embedding=*/true, weights_.token_embedding);
    return absl::OkStatus();
  }

  absl::Status PlanOneLayer(int layer) {
    LayerWeights& weights = weights_.layers[layer];
    ABSL_RETURN_IF_ERROR(PlanLayer(origin_, layer, plan_, weights));
    return PlanExperts(origin_, layer, origin_.shard.host_experts, host_plan_,
                       weights.feed_forward.host_experts);
  }

  const WeightPlan& plan() const { return plan_; }

  absl::StatusOr<ModelWeights> Upload(Backend& backend, Backend* host = nullptr) {
    ABSL_RETURN_IF_ERROR(plan_.Upload(backend, weights_.storage));
    if (shares_embedding_) weights_.output = weights_.token_embedding;
    if (host != nullptr) {
      ABSL_RETURN_IF_ERROR(host_plan_.Upload(*host, weights_.host_storage));
    }
    return std::move(weights_);
  }

 private:
  Axis tokens() const { return {spec_.vocab_size, origin_.shard.vocabulary}; }

  // As in transformers, tied embeddings may be stored under either name or both.
  std::string EmbeddingName() const {
    std::string name = names_.base_prefix + names_.token_embedding;
    const Checkpoint& checkpoint = origin_.checkpoint;
    if (spec_.tied_embeddings && checkpoint.HasMatrix(names_.output) &&
        !checkpoint.HasMatrix(name)) {
      return names_.output;
    }
    return name;
  }

  // If the two copies of tied embeddings differ, they are not tied after all.
  absl::Status PlanOutput() {
    shares_embedding_ = spec_.tied_embeddings && (!origin_.checkpoint.HasMatrix(names_.output) ||
                                                  EmbeddingName() == names_.output);
    if (shares_embedding_) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const WeightPart output, FindTable(names_.output, tokens()));
    shares_embedding_ = spec_.tied_embeddings && AreEqualTables(embedding_, output);
    if (!shares_embedding_) PlanTable(output, /*is_embedding=*/false, weights_.output);
    return absl::OkStatus();
  }

  // A table has a row of hidden_size for each token or position.
  absl::StatusOr<WeightPart> FindTable(std::string_view name, Axis entries) const {
    const int cols = spec_.hidden_size;
    ABSL_ASSIGN_OR_RETURN(
        const WeightPart whole,
        origin_.checkpoint.GetMatrix(name, {.rows = entries.size, .cols = cols, .is_table = true}));
    return Slice(whole, cols, entries.held, {0, cols});
  }

  void PlanTable(const WeightPart& part, bool is_embedding, Weight& destination) {
    plan_.AddMatrix({.parts = {part}, .cols = spec_.hidden_size, .is_table = is_embedding},
                    destination);
  }

  const WeightOrigin& origin_;
  const ModelSpec& spec_;
  const TensorNames& names_;
  ModelWeights weights_;
  WeightPlan plan_;
  WeightPlan host_plan_;
  WeightPart embedding_;
  bool shares_embedding_ = false;
};

}  // namespace

absl::StatusOr<ModelWeights> LoadWeights(const WeightOrigin& origin, Backend& backend,
                                         Backend* host) {
  WeightLoader loader(origin);
  ABSL_RETURN_IF_ERROR(loader.PlanAll());
  return loader.Upload(backend, host);
}

absl::StatusOr<ModelWeights> LoadEmbeddingWeights(const WeightOrigin& origin, Backend& backend) {
  WeightLoader loader(origin);
  ABSL_RETURN_IF_ERROR(loader.PlanEmbeddings());
  return loader.Upload(backend);
}

absl::StatusOr<ModelWeights> LoadLayerWeights(const WeightOrigin& origin, int layer,
                                              Backend& backend) {
  WeightLoader loader(origin);
  ABSL_RETURN_IF_ERROR(loader.PlanOneLayer(layer));
  return loader.Upload(backend);
}

absl::StatusOr<size_t> ForecastWeightBytes(const ModelSpec& spec, const Checkpoint& checkpoint,
                                           const Shard& shard, std::optional<DType> plain_dtype) {
  const WeightOrigin origin = {spec, checkpoint, NamesIn(spec, checkpoint), shard};
  WeightLoader loader(origin);
  ABSL_RETURN_IF_ERROR(loader.PlanAll());
  return loader.plan().Bytes(plain_dtype);
}

absl::StatusOr<size_t> ForecastExpertBytes(const ModelSpec& spec, const Checkpoint& checkpoint,
                                           std::optional<DType> plain_dtype) {
  const WeightOrigin origin = {spec, checkpoint, NamesIn(spec, checkpoint)};
  WeightPlan plan(checkpoint);
  ExpertWeights unused;
  for (int layer = 0; layer < spec.num_layers(); ++layer) {
    ABSL_RETURN_IF_ERROR(PlanExperts(origin, layer, {0, 1}, plan, unused));
  }
  return plan.Bytes(plain_dtype);
}

}  // namespace baton
