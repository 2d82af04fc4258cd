#include "worker/model/weights.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// In floats. Gives each vector the alignment of a buffer of its own.
constexpr size_t kVectorAlignment = 64;

// The rows or the columns of a tensor, and those of them that this rank holds.
struct Axis {
  int size = 0;
  Range held;
};

Axis Whole(int size) { return {size, {0, size}}; }

// A module's full name, its number of outputs, and those that this rank holds.
struct Module {
  std::string name;
  int rows = 0;
  std::vector<Range> held;
};

Module MakeModule(std::string name, Axis rows) { return {std::move(name), rows.size, {rows.held}}; }

// One name for several `outputs` stands for a module that the checkpoint has already stacked.
std::vector<Module> Stack(const std::string& prefix, const std::vector<std::string>& names,
                          const std::vector<Axis>& outputs) {
  std::vector<Module> modules;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (i < names.size()) modules.push_back({.name = prefix + names[i]});
    Module& module = modules.back();
    const Range held = {module.rows + outputs[i].held.first, outputs[i].held.count};
    if (!module.held.empty() && module.held.back().end() == held.first) {
      module.held.back().count += held.count;
    } else {
      module.held.push_back(held);
    }
    module.rows += outputs[i].size;
  }
  return modules;
}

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

// Works in two passes, so that a bad checkpoint is refused before anything large is allocated:
// Plan finds and checks every tensor and notes where it goes, and Upload then moves them all.
//
// The ranks' results are added up, so what must count once is rank 0's alone: the position
// embedding, and the bias of a matrix whose inputs are divided.
class WeightLoader {
 public:
  WeightLoader(const ModelSpec& spec, const Checkpoint& checkpoint, const Shard& shard,
               bool bare_up, ModelWeights& weights)
      : spec_(spec), checkpoint_(checkpoint), shard_(shard), bare_up_(bare_up), weights_(weights) {}

  absl::Status Plan() {
    const TensorNames& names = spec_.names;
    const bool is_base_model =
        checkpoint_.Contains(absl::StrCat(names.layers, ".0.", names.attention_norm, ".weight"));
    const std::string prefix = is_base_model ? "" : names.base_prefix;
    ABSL_RETURN_IF_ERROR(PlanEmbeddings(prefix));
    weights_.layers.resize(spec_.num_layers());
    for (int i = 0; i < spec_.num_layers(); ++i) {
      const std::string layer_prefix = absl::StrCat(prefix, names.layers, ".", i, ".");
      ABSL_RETURN_IF_ERROR(PlanAttention(layer_prefix, weights_.layers[i]));
      ABSL_RETURN_IF_ERROR(PlanFeedForward(layer_prefix, weights_.layers[i]));
    }
    return PlanNorm(prefix + names.final_norm, spec_.hidden_size, weights_.final_norm);
  }

  size_t PlannedBytes(std::optional<DType> plain_dtype) const {
    size_t bytes = vector_values_.size() * sizeof(float);
    for (const auto& [destination, source] : matrices_) {
      for (const WeightPart& part : source.parts) {
        bytes += EstimateBytes(part, source.cols, plain_dtype.value_or(part.dtype));
      }
    }
    return bytes;
  }

  absl::Status Upload(Backend& backend) {
    for (auto& [destination, source] : matrices_) {
      ABSL_ASSIGN_OR_RETURN(LoadedWeight loaded, backend.LoadWeight(source));
      source = {};  // A quantized part may hold memory of its own.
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
  // As in transformers, tied embeddings may be stored under either name or both; and if the two
  // copies differ, they are not tied after all.
  absl::Status PlanEmbeddings(const std::string& prefix) {
    const TensorNames& names = spec_.names;
    if (!names.position_embedding.empty() && shard_.rank == 0) {
      ABSL_ASSIGN_OR_RETURN(const WeightPart positions,
                            FindTable(prefix + names.position_embedding, Whole(spec_.max_context)));
      PlanTable(positions, /*is_embedding=*/true, weights_.position_embedding);
    }
    const Axis tokens = {spec_.vocab_size, shard_.vocabulary};
    const bool has_output = checkpoint_.HasMatrix(names.output);
    std::string input_name = prefix + names.token_embedding;
    if (spec_.tied_embeddings && has_output && !checkpoint_.HasMatrix(input_name)) {
      input_name = names.output;
    }
    ABSL_ASSIGN_OR_RETURN(const WeightPart input, FindTable(input_name, tokens));
    PlanTable(input, /*is_embedding=*/true, weights_.token_embedding);

    shares_embedding_ = spec_.tied_embeddings && (!has_output || input_name == names.output);
    if (shares_embedding_) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const WeightPart output, FindTable(names.output, tokens));
    shares_embedding_ = spec_.tied_embeddings && AreEqualTables(input, output);
    if (!shares_embedding_) PlanTable(output, /*is_embedding=*/false, weights_.output);
    return absl::OkStatus();
  }

  absl::Status PlanAttention(const std::string& prefix, LayerWeights& layer) {
    const TensorNames& names = spec_.names;
    const int head_dim = spec_.head_dim;
    const auto elements = [head_dim](int num_heads, Range held) {
      return Axis{num_heads * head_dim, {held.first * head_dim, held.count * head_dim}};
    };
    const Axis queries = elements(spec_.num_heads, shard_.query_heads);
    const Axis keys = elements(spec_.num_kv_heads, shard_.kv_heads);

    ABSL_RETURN_IF_ERROR(
        PlanNorm(prefix + names.attention_norm, spec_.hidden_size, layer.attention_norm));
    ABSL_RETURN_IF_ERROR(PlanLinear(Stack(prefix, names.qkv, {queries, keys, keys}),
                                    Whole(spec_.hidden_size), {.bias = spec_.qkv_bias}, layer.qkv));
    if (!names.query_norm.empty()) {
      ABSL_RETURN_IF_ERROR(PlanNorm(prefix + names.query_norm, head_dim, layer.query_norm));
      ABSL_RETURN_IF_ERROR(PlanNorm(prefix + names.key_norm, head_dim, layer.key_norm));
    }
    if (shard_.repeats_heads) return absl::OkStatus();
    return PlanLinear({MakeModule(prefix + names.attention_output, Whole(spec_.hidden_size))},
                      queries, {.bias = spec_.attention_output_bias && shard_.rank == 0},
                      layer.attention_output);
  }

  absl::Status PlanFeedForward(const std::string& prefix, LayerWeights& layer) {
    const TensorNames& names = spec_.names;
    const Axis hidden = Whole(spec_.hidden_size);
    const Axis inner = {spec_.intermediate_size, shard_.feed_forward};
    ABSL_RETURN_IF_ERROR(
        PlanNorm(prefix + names.feed_forward_norm, hidden.size, layer.feed_forward_norm));
    ABSL_RETURN_IF_ERROR(PlanLinear(
        Stack(prefix, names.up, std::vector(names.up.size(), inner)), hidden,
        {.bias = spec_.feed_forward_bias, .gated = spec_.gated() && !bare_up_}, layer.up));
    return PlanLinear({MakeModule(prefix + names.down, hidden)}, inner,
                      {.bias = spec_.feed_forward_bias && shard_.rank == 0}, layer.down);
  }

  struct LinearKind {
    bool bias = false;
    bool gated = false;
  };

  absl::Status PlanLinear(const std::vector<Module>& modules, Axis inputs, LinearKind kind,
                          LinearWeights& linear) {
    WeightSource source = {.cols = inputs.held.count, .gated = kind.gated};
    for (const Module& module : modules) {
      const MatrixShape shape = {module.rows, inputs.size, spec_.names.transposed};
      ABSL_ASSIGN_OR_RETURN(const WeightPart whole, checkpoint_.GetMatrix(module.name, shape));
      for (const Range rows : module.held) {
        source.parts.push_back(Slice(whole, inputs.size, rows, inputs.held));
      }
    }
    matrices_.emplace_back(&linear.weight, std::move(source));
    return kind.bias ? PlanVector(modules, ".bias", linear.bias) : absl::OkStatus();
  }

  absl::Status PlanNorm(std::string name, int size, NormWeights& norm) {
    const Module module = MakeModule(std::move(name), Whole(size));
    ABSL_RETURN_IF_ERROR(PlanVector({&module, 1}, ".weight", norm.gain));
    if (spec_.norm != NormKind::kLayer) return absl::OkStatus();
    return PlanVector({&module, 1}, ".bias", norm.bias);
  }

  absl::Status PlanVector(std::span<const Module> modules, std::string_view suffix,
                          const float*& destination) {
    vectors_.emplace_back(&destination, vector_values_.size());
    for (const Module& module : modules) {
      ABSL_ASSIGN_OR_RETURN(const std::vector<float> whole,
                            checkpoint_.GetVector(absl::StrCat(module.name, suffix), module.rows));
      for (const Range rows : module.held) {
        vector_values_.insert(vector_values_.end(), whole.begin() + rows.first,
                              whole.begin() + rows.end());
      }
    }
    vector_values_.resize(RoundUp(vector_values_.size(), kVectorAlignment));
    return absl::OkStatus();
  }

  // A table has a row of hidden_size for each token or position.
  absl::StatusOr<WeightPart> FindTable(std::string_view name, Axis entries) const {
    const int cols = spec_.hidden_size;
    ABSL_ASSIGN_OR_RETURN(
        const WeightPart whole,
        checkpoint_.GetMatrix(name, {.rows = entries.size, .cols = cols, .is_table = true}));
    return Slice(whole, cols, entries.held, {0, cols});
  }

  void PlanTable(const WeightPart& part, bool is_embedding, Weight& destination) {
    matrices_.emplace_back(
        &destination,
        WeightSource{.parts = {part}, .cols = spec_.hidden_size, .is_table = is_embedding});
  }

  const ModelSpec& spec_;
  const Checkpoint& checkpoint_;
  const Shard& shard_;
  const bool bare_up_;
  ModelWeights& weights_;

  std::vector<std::pair<Weight*, WeightSource>> matrices_;
  // All gains and biases share one buffer. Each has its offset into vector_values_.
  std::vector<std::pair<const float**, size_t>> vectors_;
  std::vector<float> vector_values_;
  bool shares_embedding_ = false;
};

}  // namespace

absl::StatusOr<ModelWeights> LoadWeights(const ModelSpec& spec, const Checkpoint& checkpoint,
                                         Backend& backend, const Shard& shard, bool bare_up) {
  ModelWeights weights;
  WeightLoader loader(spec, checkpoint, shard, bare_up, weights);
  ABSL_RETURN_IF_ERROR(loader.Plan());
  ABSL_RETURN_IF_ERROR(loader.Upload(backend));
  return weights;
}

absl::StatusOr<size_t> ForecastWeightBytes(const ModelSpec& spec, const Checkpoint& checkpoint,
                                           const Shard& shard, std::optional<DType> plain_dtype) {
  ModelWeights unused;
  WeightLoader loader(spec, checkpoint, shard, /*bare_up=*/false, unused);
  ABSL_RETURN_IF_ERROR(loader.Plan());
  return loader.PlannedBytes(plain_dtype);
}

}  // namespace baton
