#include "worker/checkpoint/gguf/gguf_checkpoint.h"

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
};
// By Hugging Face's name, every tensor that the model may have.
using Sources = absl::flat_hash_map<std::string, Source>;

Sources ListSources(const GgufArchitecture& architecture, int num_layers, int head_dim) {
  Sources sources;
  const auto add = [&](const GgufModule& module, std::string_view prefix,
                       std::string_view gguf_prefix) {
    for (const std::string_view suffix : {".weight", ".bias"}) {
      if (suffix == ".bias" && !module.may_have_bias) continue;
      sources[absl::StrCat(prefix, module.hugging_face, suffix)] = {
          absl::StrCat(gguf_prefix, module.gguf, suffix), module.interleaved ? head_dim : 0};
    }
  };
  for (const GgufModule& module : architecture.modules) add(module, "", "");
  for (int i = 0; i < num_layers; ++i) {
    for (const GgufModule& module : architecture.layer_modules) {
      add(module, absl::StrCat(architecture.layers, ".", i, "."), absl::StrCat("blk.", i, "."));
    }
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
                          model_.Get(source->name, {shape.rows, shape.cols}));
    const GgmlType& type = *tensor->type;
    const int head_dim = source->interleaved_head_dim;
    if (!type.plain.has_value()) {
      return WeightPart{.rows = shape.rows,
                        .quantized = MakeGgmlMatrix(type, tensor->bytes.data(), shape.rows,
                                                    shape.cols, head_dim)};
    }
    return WeightPart{.data = head_dim == 0 ? tensor->bytes.data() : Reorder(*tensor, head_dim),
                      .dtype = *type.plain,
                      .rows = shape.rows,
                      .row_stride = shape.cols};
  }

  absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const override {
    ABSL_ASSIGN_OR_RETURN(const Source* source, FindSource(name));
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> stored, model_.GetVector(source->name, size));
    std::vector<float> values(size);
    for (int i = 0; i < size; ++i) {
      values[i] = stored[InterleavedRow(i, source->interleaved_head_dim)];
    }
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

  // Strides cannot undo the interleaving, so a plain matrix is copied, once.
  const char* Reorder(const GgufTensor& tensor, int head_dim) const {
    const absl::MutexLock lock(mutex_);
    std::vector<char>& copy = reordered_[tensor.name];
    if (!copy.empty()) return copy.data();
    copy.reserve(tensor.bytes.size());
    const size_t row_bytes = tensor.type->RowBytes(tensor.shape.back());
    for (int row = 0; row < tensor.shape.front(); ++row) {
      const char* stored = tensor.bytes.data() + InterleavedRow(row, head_dim) * row_bytes;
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
  ABSL_ASSIGN_OR_RETURN(const int num_layers, config.GetSize("num_hidden_layers"));
  ABSL_ASSIGN_OR_RETURN(const int head_dim, config.GetSize("head_dim"));
  Sources sources = ListSources(*architecture, num_layers, head_dim);

  absl::flat_hash_set<std::string_view> usable;
  for (const auto& [name, source] : sources) usable.insert(source.name);
  if (architecture->is_llama_like) usable.insert(kGgufRopeDivisors);
  for (const auto& [name, tensor] : model.tensors()) {
    if (usable.contains(name)) continue;
    return absl::UnimplementedError(absl::StrCat(file.name(), ": tensor ", name,
                                                 " has no place in a dense ", architecture->name,
                                                 " of ", num_layers, " layers"));
  }
  return std::make_unique<GgufCheckpoint>(std::move(model), std::move(sources));
}

}  // namespace baton
