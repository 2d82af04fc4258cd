#include "worker/checkpoint/dummy_checkpoint.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/formats/named_encodings.h"
#include "kernels/formats/random_matrix.h"
#include "kernels/sampling_noise.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/gguf/file.h"
#include "worker/checkpoint/gguf/gguf_checkpoint.h"
#include "worker/checkpoint/importers/quantization.h"

namespace baton {
namespace {

// What a mix of encodings must know of the whole model.
struct Outline {
  int num_layers = 1;
  bool tied_embeddings = false;
};

absl::StatusOr<Outline> ReadOutline(const Config& config) {
  const bool is_gpt2 = config.Has("n_layer");
  Outline outline;
  ABSL_ASSIGN_OR_RETURN(outline.num_layers,
                        config.GetSize(is_gpt2 ? "n_layer" : "num_hidden_layers", 1));
  ABSL_ASSIGN_OR_RETURN(outline.tied_embeddings, config.Get<bool>("tie_word_embeddings", is_gpt2));
  return outline;
}

MatrixPlace PlaceOf(std::string_view module, const MatrixShape& shape, const Outline& outline) {
  static constexpr std::pair<std::string_view, MatrixRole> kRoles[] = {
      {"qkv_proj", MatrixRole::kValue},
      {"c_attn", MatrixRole::kValue},
      {"v_proj", MatrixRole::kValue},
      {"o_proj", MatrixRole::kAttentionOutput},
      {"attn.c_proj", MatrixRole::kAttentionOutput},
      {"down_proj", MatrixRole::kDown},
      {"mlp.c_proj", MatrixRole::kDown}};
  MatrixPlace place = {.num_layers = outline.num_layers, .cols = shape.cols};
  if (shape.is_table) {
    const bool is_head = outline.tied_embeddings || module.ends_with("lm_head");
    place.role = is_head ? MatrixRole::kHead : MatrixRole::kEmbedding;
    return place;
  }
  const auto* role = std::ranges::find_if(
      kRoles, [module](const auto& entry) { return module.ends_with(entry.first); });
  if (role != std::end(kRoles)) place.role = role->second;
  for (const std::string_view word : absl::StrSplit(module, '.')) {
    if (int layer = 0; absl::SimpleAtoi(word, &layer)) place.layer = layer;
  }
  return place;
}

// The same in every process, which absl::Hash is not.
uint64_t SeedOf(std::string_view module) {
  uint64_t seed = 0;
  for (const unsigned char letter : module) seed = SplitMix(seed, letter);
  return seed;
}

// Decides how each matrix is encoded.
struct Chooser {
  std::string description;
  // Nothing for a plain matrix.
  std::function<absl::StatusOr<std::optional<Scheme>>(std::string_view module, const MatrixShape&)>
      choose;
};

absl::StatusOr<Chooser> ChooseByName(const std::filesystem::path& path, const std::string& name) {
  const std::vector<std::string_view> names = QuantizationNames();
  if (std::ranges::find(names, name) == names.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--quantization ", name, " is unknown; dummy weights can be ", absl::StrJoin(names, ", ")));
  }
  ABSL_ASSIGN_OR_RETURN(const Config config, ReadModelConfig(path));
  ABSL_ASSIGN_OR_RETURN(const Outline outline, ReadOutline(config));
  const auto choose = [name, outline](std::string_view module,
                                      const MatrixShape& shape) -> std::optional<Scheme> {
    if (module.ends_with("wpe")) return std::nullopt;  // Nobody quantizes positions.
    const std::optional<Encoding> encoding = ChooseEncoding(name, PlaceOf(module, shape, outline));
    if (!encoding) return std::nullopt;
    return Scheme{.encoding = *encoding};
  };
  return Chooser{name, choose};
}

Chooser ChooseByConfig(const Quantization& quantization) {
  const auto choose = [quantization](
                          std::string_view module,
                          const MatrixShape& shape) -> absl::StatusOr<std::optional<Scheme>> {
    if (shape.is_table || shape.cols % 16 != 0) return std::nullopt;
    return quantization.PredictScheme({module});
  };
  return {quantization.Describe(), choose};
}

absl::StatusOr<Chooser> ChooseAsGgufFile(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Checkpoint> file, OpenGgufCheckpoint(path, ""));
  const auto choose = [file](std::string_view module,
                             const MatrixShape& shape) -> absl::StatusOr<std::optional<Scheme>> {
    ABSL_ASSIGN_OR_RETURN(const WeightPart part, file->GetMatrix(module, shape));
    if (part.quantized == nullptr) return std::nullopt;
    return Scheme{.encoding = part.quantized->encoding()};
  };
  return Chooser{file->Sample(), choose};
}

absl::StatusOr<Chooser> FindChooser(const std::filesystem::path& path, const std::string& name) {
  if (IsGgufPath(path)) {
    return name.empty() || name == "gguf" ? ChooseAsGgufFile(path) : ChooseByName(path, name);
  }
  ABSL_ASSIGN_OR_RETURN(const std::optional<Quantization> quantization, Quantization::Read(path));
  if (quantization && (name.empty() || quantization->IsCalled(name))) {
    return ChooseByConfig(*quantization);
  }
  if (!name.empty()) return ChooseByName(path, name);
  return Chooser{"", [](std::string_view, const MatrixShape&) { return std::nullopt; }};
}

class DummyCheckpoint final : public Checkpoint {
 public:
  DummyCheckpoint(DType dtype, Chooser chooser) : dtype_(dtype), chooser_(std::move(chooser)) {}

  bool HasMatrix(std::string_view /*module*/) const override { return false; }
  bool Contains(std::string_view /*name*/) const override { return false; }

  absl::StatusOr<WeightPart> GetMatrix(std::string_view module,
                                       const MatrixShape& shape) const override {
    WeightPart part = {.dtype = dtype_,
                       .rows = shape.rows,
                       .row_stride = shape.cols,
                       .random_seed = SeedOf(module)};
    ABSL_ASSIGN_OR_RETURN(const std::optional<Scheme> scheme, chooser_.choose(module, shape));
    if (scheme) {
      part.quantized = RandomQuantizedMatrix(scheme->encoding, shape.rows, shape.cols,
                                             part.random_seed, scheme->act_order);
    }
    return part;
  }

  absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const override {
    return std::vector<float>(size, name.ends_with(".bias") ? 0 : 1);
  }

  std::string Sample() const override {
    return absl::StrCat("random ", NameOf(dtype_), " ", chooser_.description);
  }

 private:
  const DType dtype_;
  const Chooser chooser_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenDummyCheckpoint(const std::filesystem::path& path,
                                                                const CheckpointOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Chooser chooser, FindChooser(path, options.quantization));
  return std::make_unique<DummyCheckpoint>(options.dtype, std::move(chooser));
}

}  // namespace baton
