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

// Random attention averages a sequence's tokens, and over many layers makes them alike, so that all
// would take the same experts. This gain on its input keeps them apart.
constexpr float kMixtureAttentionGain = 0.01F;

// What a mix of encodings must know of the whole model.
struct Outline {
  int num_layers = 1;
  bool tied_embeddings = false;
  int num_experts = 0;
};

absl::StatusOr<Outline> ReadOutline(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const Config whole, IsGgufPath(path)
                                                ? ReadModelConfig(path)
                                                : Config::ReadOptional(path / "config.json"));
  ABSL_ASSIGN_OR_RETURN(const Config text, whole.GetSection("text_config"));
  const Config& config = text.empty() ? whole : text;
  ABSL_ASSIGN_OR_RETURN(const auto type, whole.Get<std::string>("model_type", ""));
  const bool is_gpt2 = config.Has("n_layer");
  const bool is_tied = is_gpt2 || type == "opt" || type.starts_with("gemma");
  Outline outline;
  ABSL_ASSIGN_OR_RETURN(outline.num_layers,
                        config.GetSize(is_gpt2 ? "n_layer" : "num_hidden_layers", 1));
  ABSL_ASSIGN_OR_RETURN(outline.tied_embeddings, whole.Get<bool>("tie_word_embeddings", is_tied));
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    ABSL_ASSIGN_OR_RETURN(outline.num_experts, config.Get<int32_t>(key, outline.num_experts));
  }
  return outline;
}

MatrixPlace PlaceOf(std::string_view module, const MatrixShape& shape, const Outline& outline) {
  static constexpr std::pair<std::string_view, MatrixRole> kRoles[] = {
      {"qkv_proj", MatrixRole::kValue},
      {"c_attn", MatrixRole::kValue},
      {"query_key_value", MatrixRole::kValue},
      {"v_proj", MatrixRole::kValue},
      {"o_proj", MatrixRole::kAttentionOutput},
      {"attn.c_proj", MatrixRole::kAttentionOutput},
      {"attention.dense", MatrixRole::kAttentionOutput},
      {"out_proj", MatrixRole::kAttentionOutput},
      {"down_proj", MatrixRole::kDown},
      {"dense_4h_to_h", MatrixRole::kDown},
      {"fc2", MatrixRole::kDown},
      {"mlp.c_proj", MatrixRole::kDown}};
  MatrixPlace place = {.num_layers = outline.num_layers, .cols = shape.cols};
  if (shape.is_table) {
    const bool is_head = outline.tied_embeddings || IsOutputHead(module);
    place.role = is_head ? MatrixRole::kHead : MatrixRole::kEmbedding;
    return place;
  }
  const auto* role = std::ranges::find_if(
      kRoles, [module](const auto& entry) { return module.ends_with(entry.first); });
  if (role != std::end(kRoles)) place.role = role->second;
  for (const std::string_view word : absl::StrSplit(module, '.')) {
    if (int layer = 0; absl::SimpleAtoi(word, &layer)) {
      place.layer = layer;
      break;  // A second number is an expert's.
    }
  }
  return place;
}

// With exactly eight experts, llama-quantize spends more bits on attention.
std::string_view MixFor(std::string_view name, std::string_view module, const Outline& outline) {
  if (outline.num_experts != 8 || !name.starts_with('q')) return name;
  if (module.ends_with("k_proj") || module.ends_with("v_proj")) return "q8_0";
  const bool is_narrow = name.starts_with("q4_k_") || name == "q3_k_s" || name == "q3_k_m";
  return is_narrow && module.ends_with("o_proj") ? "q5_k" : name;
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

absl::StatusOr<Chooser> ChooseByName(const std::string& name, const Outline& outline) {
  const std::vector<std::string_view> names = QuantizationNames();
  if (std::ranges::find(names, name) == names.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--quantization ", name, " is unknown; dummy weights can be ", absl::StrJoin(names, ", ")));
  }
  const auto choose = [name, outline](std::string_view module,
                                      const MatrixShape& shape) -> std::optional<Scheme> {
    // Nobody quantizes positions.
    if (module.ends_with("wpe") || module.ends_with("embed_positions")) return std::nullopt;
    const std::optional<Encoding> encoding =
        ChooseEncoding(MixFor(name, module, outline), PlaceOf(module, shape, outline));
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

absl::StatusOr<Chooser> FindChooser(const std::filesystem::path& path, const std::string& name,
                                    const Outline& outline) {
  if (IsGgufPath(path)) {
    return name.empty() || name == "gguf" ? ChooseAsGgufFile(path) : ChooseByName(name, outline);
  }
  ABSL_ASSIGN_OR_RETURN(const std::optional<Quantization> quantization, Quantization::Read(path));
  if (quantization && (name.empty() || quantization->IsCalled(name))) {
    return ChooseByConfig(*quantization);
  }
  if (!name.empty()) return ChooseByName(name, outline);
  return Chooser{"", [](std::string_view, const MatrixShape&) { return std::nullopt; }};
}

class DummyCheckpoint final : public Checkpoint {
 public:
  DummyCheckpoint(DType dtype, Chooser chooser, bool has_experts)
      : dtype_(dtype), chooser_(std::move(chooser)), has_experts_(has_experts) {}

  bool HasMatrix(std::string_view /*module*/) const override { return false; }
  bool Contains(std::string_view /*name*/) const override { return false; }

  absl::StatusOr<WeightPart> GetMatrix(std::string_view module,
                                       const MatrixShape& shape) const override {
    WeightPart part = {.dtype = dtype_,
                       .rows = shape.rows,
                       .row_stride = shape.cols,
                       .random_seed = SeedOf(module)};
    if (shape.stays_plain) return part;
    ABSL_ASSIGN_OR_RETURN(const std::optional<Scheme> scheme, chooser_.choose(module, shape));
    if (scheme) {
      part.quantized = RandomQuantizedMatrix(scheme->encoding, shape.rows, shape.cols,
                                             part.random_seed, scheme->act_order);
    }
    return part;
  }

  absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const override {
    if (has_experts_ &&
        (name.ends_with("input_layernorm.weight") || name.ends_with("kv_a_layernorm.weight"))) {
      return std::vector<float>(size, kMixtureAttentionGain);
    }
    return std::vector<float>(size, name.ends_with(".bias") ? 0 : 1);
  }

  std::string Sample() const override {
    return absl::StrCat("random ", NameOf(dtype_), " ", chooser_.description);
  }

 private:
  const DType dtype_;
  const Chooser chooser_;
  const bool has_experts_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenDummyCheckpoint(const std::filesystem::path& path,
                                                                const CheckpointOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const Outline outline, ReadOutline(path));
  ABSL_ASSIGN_OR_RETURN(Chooser chooser, FindChooser(path, options.quantization, outline));
  return std::make_unique<DummyCheckpoint>(options.dtype, std::move(chooser),
                                           outline.num_experts > 0);
}

}  // namespace baton
