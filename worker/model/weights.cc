#include "worker/model/weights.h"

#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/float16.h"

namespace baton {
namespace {

// In floats. Gives each vector the alignment of a buffer of its own.
constexpr size_t kVectorAlignment = 64;

// A module's full name, and its number of outputs.
struct Module {
  std::string name;
  int rows = 0;
};

// Works in two passes, so that a bad checkpoint is refused before anything large is allocated:
// Plan finds and checks every tensor and notes where it goes, and Upload then moves them all.
class WeightLoader {
 public:
  WeightLoader(const ModelSpec& spec, const Checkpoint* checkpoint, ModelWeights& weights)
      : spec_(spec), checkpoint_(checkpoint), weights_(weights) {}

  absl::Status Plan() {
    const TensorNames& names = spec_.names;
    const std::string first_norm = absl::StrCat(names.layers, ".0.", names.attention_norm);
    const std::string prefix = Contains(first_norm) ? "" : names.base_prefix;
    ABSL_RETURN_IF_ERROR(PlanEmbeddings(prefix));
    weights_.layers.resize(spec_.num_layers());
    for (int i = 0; i < spec_.num_layers(); ++i) {
      ABSL_RETURN_IF_ERROR(
          PlanLayer(absl::StrCat(prefix, names.layers, ".", i, "."), weights_.layers[i]));
    }
    return PlanNorm({prefix + names.final_norm, spec_.hidden_size}, weights_.final_norm);
  }

  absl::Status Upload(Backend& backend) {
    for (const auto& [destination, source] : matrices_) {
      ABSL_ASSIGN_OR_RETURN(LoadedWeight loaded, backend.LoadWeight(source));
      *destination = loaded.weight;
      weights_.storage.push_back(std::move(loaded.storage));
      weights_.size_bytes += loaded.size_bytes;
    }
    if (shares_embedding_) weights_.output = weights_.token_embedding;

    const size_t bytes = vector_values_.size() * sizeof(float);
    ABSL_ASSIGN_OR_RETURN(Buffer buffer, backend.Allocate(bytes));
    backend.CopyToDevice(buffer.get(), vector_values_.data(), bytes);
    backend.Synchronize();
    for (const auto& [destination, offset] : vectors_) {
      *destination = static_cast<const float*>(buffer.get()) + offset;
    }
    weights_.storage.push_back(std::move(buffer));
    weights_.size_bytes += bytes;
    return absl::OkStatus();
  }

 private:
  bool Contains(std::string_view module) const {
    return checkpoint_ != nullptr && checkpoint_->Contains(absl::StrCat(module, ".weight"));
  }

  // As in transformers, tied embeddings may be stored under either name or both; and if the two
  // copies differ, they are not tied after all.
  absl::Status PlanEmbeddings(const std::string& prefix) {
    const TensorNames& names = spec_.names;
    if (!names.position_embedding.empty()) {
      ABSL_ASSIGN_OR_RETURN(const WeightPart positions,
                            FindTable({prefix + names.position_embedding, spec_.max_context}));
      PlanTable(positions, weights_.position_embedding);
    }
    Module input = {prefix + names.token_embedding, spec_.vocab_size};
    const Module output = {names.output, spec_.vocab_size};
    if (spec_.tied_embeddings && !Contains(input.name) && Contains(output.name)) input = output;
    ABSL_ASSIGN_OR_RETURN(const WeightPart input_part, FindTable(input));
    PlanTable(input_part, weights_.token_embedding);

    shares_embedding_ = spec_.tied_embeddings && !Contains(output.name);
    if (shares_embedding_) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const WeightPart output_part, FindTable(output));
    shares_embedding_ = spec_.tied_embeddings && AreEqualTables(input_part, output_part);
    if (!shares_embedding_) PlanTable(output_part, weights_.output);
    return absl::OkStatus();
  }

  absl::Status PlanLayer(const std::string& prefix, LayerWeights& layer) {
    const TensorNames& names = spec_.names;
    const int hidden = spec_.hidden_size;
    ABSL_RETURN_IF_ERROR(PlanNorm({prefix + names.attention_norm, hidden}, layer.attention_norm));
    const auto qkv =
        Stack(prefix, names.qkv, {spec_.query_size(), spec_.kv_size(), spec_.kv_size()});
    ABSL_RETURN_IF_ERROR(PlanLinear(qkv, {.cols = hidden}, spec_.qkv_bias, layer.qkv));
    if (!names.query_norm.empty()) {
      ABSL_RETURN_IF_ERROR(PlanNorm({prefix + names.query_norm, spec_.head_dim}, layer.query_norm));
      ABSL_RETURN_IF_ERROR(PlanNorm({prefix + names.key_norm, spec_.head_dim}, layer.key_norm));
    }
    ABSL_RETURN_IF_ERROR(PlanLinear({{prefix + names.attention_output, hidden}},
                                    {.cols = spec_.query_size()}, spec_.attention_output_bias,
                                    layer.attention_output));

    ABSL_RETURN_IF_ERROR(
        PlanNorm({prefix + names.feed_forward_norm, hidden}, layer.feed_forward_norm));
    const auto up = Stack(prefix, names.up, std::vector(names.up.size(), spec_.intermediate_size));
    ABSL_RETURN_IF_ERROR(PlanLinear(up, {.cols = hidden, .gated = spec_.gated()},
                                    spec_.feed_forward_bias, layer.up));
    return PlanLinear({{prefix + names.down, hidden}}, {.cols = spec_.intermediate_size},
                      spec_.feed_forward_bias, layer.down);
  }

  // One name stands for a module that the checkpoint has already stacked.
  static std::vector<Module> Stack(const std::string& prefix, const std::vector<std::string>& names,
                                   const std::vector<int>& rows) {
    if (names.size() == 1) return {{prefix + names[0], std::reduce(rows.begin(), rows.end())}};
    std::vector<Module> modules;
    modules.reserve(names.size());
    for (size_t i = 0; i < names.size(); ++i) modules.push_back({prefix + names[i], rows[i]});
    return modules;
  }

  // `source` comes with all but its parts.
  absl::Status PlanLinear(const std::vector<Module>& modules, WeightSource source, bool has_bias,
                          LinearWeights& linear) {
    for (const Module& module : modules) {
      ABSL_ASSIGN_OR_RETURN(source.parts.emplace_back(),
                            FindMatrix(module, source.cols, spec_.names.transposed));
    }
    matrices_.emplace_back(&linear.weight, std::move(source));
    return has_bias ? PlanVector(modules, ".bias", 0, linear.bias) : absl::OkStatus();
  }

  absl::Status PlanNorm(const Module& module, NormWeights& norm) {
    ABSL_RETURN_IF_ERROR(PlanVector({&module, 1}, ".weight", 1, norm.gain));
    if (spec_.norm != NormKind::kLayer) return absl::OkStatus();
    return PlanVector({&module, 1}, ".bias", 0, norm.bias);
  }

  absl::Status PlanVector(std::span<const Module> modules, std::string_view suffix,
                          float dummy_value, const float*& destination) {
    vectors_.emplace_back(&destination, vector_values_.size());
    for (const Module& module : modules) {
      if (checkpoint_ == nullptr) {
        vector_values_.insert(vector_values_.end(), module.rows, dummy_value);
        continue;
      }
      const int64_t shape[] = {module.rows};
      ABSL_ASSIGN_OR_RETURN(const TensorView tensor,
                            checkpoint_->Get(absl::StrCat(module.name, suffix), shape));
      for (int i = 0; i < module.rows; ++i) {
        vector_values_.push_back(LoadElement(tensor.data, tensor.dtype, i));
      }
    }
    vector_values_.resize(RoundUp(vector_values_.size(), kVectorAlignment));
    return absl::OkStatus();
  }

  absl::StatusOr<WeightPart> FindMatrix(const Module& module, int cols, bool transposed) {
    WeightPart part = {.dtype = spec_.dtype, .rows = module.rows, .row_stride = cols};
    if (checkpoint_ == nullptr) {
      part.random_seed = ++num_random_parts_;
      return part;
    }
    int64_t shape[] = {module.rows, cols};
    if (transposed) {
      std::swap(shape[0], shape[1]);
      part.row_stride = 1;
      part.col_stride = module.rows;
    }
    ABSL_ASSIGN_OR_RETURN(const TensorView tensor,
                          checkpoint_->Get(module.name + ".weight", shape));
    part.data = tensor.data;
    part.dtype = tensor.dtype;
    return part;
  }

  // A table has a row of hidden_size for each token or position.
  absl::StatusOr<WeightPart> FindTable(const Module& module) {
    return FindMatrix(module, spec_.hidden_size, /*transposed=*/false);
  }

  void PlanTable(const WeightPart& part, Weight& destination) {
    matrices_.emplace_back(
        &destination, WeightSource{.parts = {part}, .cols = spec_.hidden_size, .is_table = true});
  }

  static bool AreEqualTables(const WeightPart& a, const WeightPart& b) {
    const size_t bytes = a.rows * a.row_stride * SizeOf(a.dtype);
    return a.dtype == b.dtype && (a.data == b.data || std::memcmp(a.data, b.data, bytes) == 0);
  }

  const ModelSpec& spec_;
  const Checkpoint* const checkpoint_;
  ModelWeights& weights_;

  std::vector<std::pair<Weight*, WeightSource>> matrices_;
  // All gains and biases share one buffer. Each has its offset into vector_values_.
  std::vector<std::pair<const float**, size_t>> vectors_;
  std::vector<float> vector_values_;
  bool shares_embedding_ = false;
  uint64_t num_random_parts_ = 0;
};

}  // namespace

absl::StatusOr<ModelWeights> LoadWeights(const ModelSpec& spec, const Checkpoint* checkpoint,
                                         Backend& backend, const Shard& shard) {
  if (shard.rank != 0 || shard.size != 1) {
    return absl::UnimplementedError(absl::StrCat("cannot load shard ", shard.rank, " of ",
                                                 shard.size, ": a model is loaded whole"));
  }
  ModelWeights weights;
  WeightLoader loader(spec, checkpoint, weights);
  ABSL_RETURN_IF_ERROR(loader.Plan());
  ABSL_RETURN_IF_ERROR(loader.Upload(backend));
  return weights;
}

}  // namespace baton
