#include "worker/checkpoint/gguf/gguf_checkpoint.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "kernels/formats/ggml.h"
#include "worker/checkpoint/files.h"
#include "worker/checkpoint/gguf/architectures.h"
#include "worker/checkpoint/gguf/model.h"
#include "worker/checkpoint/gguf/model_config.h"

namespace baton {
namespace {

// Where the file keeps a tensor, if it has it.
struct Source {
  std::string name;
  int interleaved_head_dim = 0;  // As InterleavedRow takes it.
  int sorted_head_dim = 0;       // 0 unless the module has `sorted_qkv`.
  // If not 0, the tensor has a slab for each expert, and this is one of them.
  int num_experts = 0;
  int expert = 0;
};

// Where the file has the `row` of Hugging Face's tensor, which has `num_rows`.
int StoredRow(const Source& source, int row, int num_rows) {
  const int head_dim = source.sorted_head_dim;
  if (head_dim == 0) return InterleavedRow(row, source.interleaved_head_dim);
  const int head = row / head_dim / 3;
  const int kind = row / head_dim % 3;
  return kind * (num_rows / 3) + head * head_dim + row % head_dim;
}

// By Hugging Face's name, every tensor that the model may have.
using Sources = absl::flat_hash_map<std::string, Source>;

struct ModelSizes {
  int num_layers = 0;
  int head_dim = 0;
  int num_experts = 0;
};

void AddSources(std::span<const GgufModule> modules, std::string_view prefix,
                std::string_view gguf_prefix, const ModelSizes& sizes, Sources& sources) {
  for (const GgufModule& module : modules) {
    const std::string name = absl::StrCat(prefix, module.hugging_face);
    const std::string stored = absl::StrCat(gguf_prefix, module.gguf);
    if (const size_t index = name.find(kEachExpert); index != std::string::npos) {
      for (int expert = 0; expert < sizes.num_experts; ++expert) {
        sources[absl::StrCat(name.substr(0, index), expert, name.substr(index + 1), ".weight")] = {
            .name = stored + ".weight", .num_experts = sizes.num_experts, .expert = expert};
      }
    } else if (module.is_bare_bias) {
      sources[name] = {stored + ".bias"};
    } else {
      const int interleaved = module.interleaved ? sizes.head_dim : 0;
      const int sorted = module.sorted_qkv ? sizes.head_dim : 0;
      sources[name + ".weight"] = {stored + ".weight", interleaved, sorted};
      if (module.may_have_bias) sources[name + ".bias"] = {stored + ".bias", interleaved, sorted};
    }
  }
}

Sources ListSources(const GgufArchitecture& architecture, const ModelSizes& sizes) {
  Sources sources;
  AddSources(architecture.modules, "", "", sizes, sources);
  for (int i = 0; i < sizes.num_layers; ++i) {
    const std::string prefix = absl::StrCat(architecture.layers, ".", i, ".");
    const std::string gguf_prefix = absl::StrCat("blk.", i, ".");
    for (const std::span<const GgufModule> modules : architecture.layer_modules) {
      AddSources(modules, prefix, gguf_prefix, sizes, sources);
    }
    if (sizes.num_experts > 0) AddSources(GgufExpertModules(), prefix, gguf_prefix, sizes, sources);
  }
  return sources;
}

class GgufCheckpoint final : public Checkpoint {
 public:
  GgufCheckpoint(GgufModel model, Sources sources)
      : model_(std::move(model)), sources_(std::move(sources)) {}

  bool HasMatrix(std::string_view module) const override {
    return Contains(absl::StrCat(module, ".weight"));
  }

  bool Contains(std::string_view name) const override {
    const auto source = sources_.find(name);
    return source != sources_.end() && model_.Find(source->second.name) != nullptr;
  }

  // Every matrix is stored [outputs, inputs], GPT-2's too.
  absl::StatusOr<WeightPart> GetMatrix(std::string_view module,
                                       const MatrixShape& shape) const override {
    ABSL_ASSIGN_OR_RETURN(const Source* source, FindSource(absl::StrCat(module, ".weight")));
    ABSL_ASSIGN_OR_RETURN(const GgufTensor* tensor,
                          model_.Get(source->name, Extents(*source, shape)));
    const GgmlType& type = *tensor->type;
    const int head_dim = source->interleaved_head_dim;
    const bool needs_copy = source->sorted_head_dim > 0 || (head_dim > 0 && type.plain.has_value());
    const char* data = needs_copy ? Reorder(*tensor, *source) : tensor->bytes.data();
    data += type.RowBytes(shape.cols) * shape.rows * source->expert;
    if (!type.plain.has_value()) {
      return WeightPart{.rows = shape.rows,
                        .quantized = MakeGgmlMatrix(type, data, shape.rows, shape.cols, head_dim)};
    }
    return WeightPart{
        .data = data, .dtype = *type.plain, .rows = shape.rows, .row_stride = shape.cols};
  }

  absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const override {
    ABSL_ASSIGN_OR_RETURN(const Source* source, FindSource(name));
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> stored, model_.GetVector(source->name, size));
    std::vector<float> values(size);
    for (int i = 0; i < size; ++i) values[i] = stored[StoredRow(*source, i, size)];
    return values;
  }

  // The same however the model is split.
  std::string Sample() const override {
    std::string sample;
    for (const auto& [name, tensor] : model_.tensors()) {
      absl::StrAppend(&sample, name, " ", tensor.type->name, " ", absl::StrJoin(tensor.shape, ","),
                      ":");
      AppendSample(tensor.bytes, sample);
    }
    return sample;
  }

 private:
  absl::StatusOr<const Source*> FindSource(std::string_view name) const {
    const auto source = sources_.find(name);
    if (source != sources_.end()) return &source->second;
    return absl::NotFoundError(absl::StrCat(model_.first_part().name(), " has no tensor ", name));
  }

  std::vector<int64_t> Extents(const Source& source, const MatrixShape& shape) const {
    if (source.num_experts > 0) return {source.num_experts, shape.rows, shape.cols};
    if (shape.num_slabs > 0) return {shape.num_slabs, shape.rows / shape.num_slabs, shape.cols};
    // The converter may have dropped an extent of 1.
    const GgufTensor* tensor = model_.Find(source.name);
    if (shape.rows == 1 && tensor != nullptr && tensor->shape.size() == 1) return {shape.cols};
    return {shape.rows, shape.cols};
  }

  // Strides cannot undo the converter's order of rows, so the matrix is copied, once.
  const char* Reorder(const GgufTensor& tensor, const Source& source) const {
    const absl::MutexLock lock(mutex_);
    std::vector<char>& copy = reordered_[tensor.name];
    if (!copy.empty()) return copy.data();
    copy.reserve(tensor.bytes.size());
    const size_t row_bytes = tensor.type->RowBytes(tensor.shape.back());
    const auto num_rows = static_cast<int>(tensor.shape.front());
    for (int row = 0; row < num_rows; ++row) {
      const char* stored = tensor.bytes.data() + StoredRow(source, row, num_rows) * row_bytes;
      copy.insert(copy.end(), stored, stored + row_bytes);
    }
    return copy.data();
  }

  const GgufModel model_;
  const Sources sources_;

  mutable absl::Mutex mutex_;
  mutable absl::flat_hash_map<std::string_view, std::vector<char>> reordered_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenGgufCheckpoint(const std::filesystem::path& path,
                                                               std::string_view quantization) {
  if (!quantization.empty() && quantization != "gguf") {
    return absl::InvalidArgumentError(absl::StrCat("--quantization ", quantization,
                                                   " cannot change ", path.string(),
                                                   ": a GGUF file is served in its own types"));
  }
  ABSL_ASSIGN_OR_RETURN(GgufModel model, GgufModel::Open(path));
  const GgufFile& file = model.first_part();
  ABSL_ASSIGN_OR_RETURN(const auto* architecture, FindGgufArchitecture(file.metadata()));
  ABSL_ASSIGN_OR_RETURN(const Config config, MakeGgufConfig(model));
  ModelSizes sizes;
  ABSL_ASSIGN_OR_RETURN(sizes.num_layers, config.GetSize("num_hidden_layers"));
  ABSL_ASSIGN_OR_RETURN(sizes.head_dim, config.GetSize("head_dim"));
  ABSL_ASSIGN_OR_RETURN(sizes.num_experts, config.Get<int32_t>("num_local_experts", 0));
  Sources sources = ListSources(*architecture, sizes);

  absl::flat_hash_set<std::string_view> usable;
  for (const auto& [name, source] : sources) usable.insert(source.name);
  if (architecture->dialect != GgufDialect::kGpt2) usable.insert(kGgufRopeDivisors);
  if (architecture->dialect == GgufDialect::kPhi3) {
    usable.insert({kGgufShortRopeDivisors, kGgufLongRopeDivisors});
  }
  for (const auto& [name, tensor] : model.tensors()) {
    if (usable.contains(name)) continue;
    return absl::UnimplementedError(
        absl::StrCat(file.name(), ": tensor ", name, " has no place in a ",
                     sizes.num_experts > 0 ? "" : "dense ", architecture->name, " of ",
                     sizes.num_layers, " layers"));
  }
  return std::make_unique<GgufCheckpoint>(std::move(model), std::move(sources));
}

}  // namespace baton
