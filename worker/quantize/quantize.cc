#include "worker/quantize/quantize.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/gguf/file.h"
#include "worker/checkpoint/importers/quantization.h"
#include "worker/engine/option_checks.h"
#include "worker/engine/startup.h"
#include "worker/model/rope.h"
#include "worker/model/weights.h"
#include "worker/quantize/awq.h"
#include "worker/quantize/e8p.h"
#include "worker/quantize/output_folder.h"
#include "worker/quantize/rounding.h"

namespace baton {
namespace {

constexpr int kLeastIntegerGroup = 32;
// What every quantized matrix needs of its inputs, and the packed ones of their outputs.
constexpr int kColumnMultiple = 16;
constexpr int kRowMultiple = 8;
constexpr int kMaxTensorsPerModule = 7;

// A plain model that has been checked, with every layer's outline.
struct Source {
  ModelSpec spec;
  TensorNames names;
  SafetensorsFolder files;
  std::vector<LayerOutline> layers;
};

absl::StatusOr<Source> OpenSource(const std::filesystem::path& folder) {
  const auto refuse = [&folder](std::string_view kind) {
    return absl::InvalidArgumentError(absl::StrCat(
        folder.string(), " is ", kind, "; quantize the plain safetensors model that it came from"));
  };
  if (IsGgufPath(folder)) return refuse("a GGUF file");
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, ReadModelSpec(folder));
  ABSL_ASSIGN_OR_RETURN(const std::optional<Quantization> quantization, Quantization::Read(folder));
  if (quantization) return refuse(absl::StrCat("already quantized, by ", quantization->method()));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> checkpoint, OpenCheckpoint(folder, {}));
  ABSL_ASSIGN_OR_RETURN(const Shard whole, PlanShard(spec, 0, 1));
  ABSL_RETURN_IF_ERROR(ForecastWeightBytes(spec, *checkpoint, whole, std::nullopt).status());
  ABSL_ASSIGN_OR_RETURN(SafetensorsFolder files, SafetensorsFolder::Open(folder));
  Source source = {spec, NamesIn(spec, *checkpoint), std::move(files)};
  for (int layer = 0; layer < spec.num_layers(); ++layer) {
    source.layers.push_back(OutlineLayer(spec, source.names, source.files, layer));
  }
  return source;
}

std::vector<const Module*> ModulesIn(std::span<const LayerOutline> layers) {
  std::vector<const Module*> modules;
  for (const LayerOutline& outline : layers) {
    for (const InputGroup& group : outline) {
      for (const Site& site : group.sites) {
        for (const Module& module : site.modules) modules.push_back(&module);
      }
    }
  }
  return modules;
}

// Refuses a model whose shapes do not suit the method.
absl::StatusOr<int> ChooseGroupSize(const Source& source, const QuantizeOptions& options) {
  const Method& method = options.method;
  const ModelSpec& spec = source.spec;
  if (method.algorithm == Algorithm::kE8p &&
      (spec.has_experts() || spec.is_latent() || spec.names.qkv_by_head)) {
    return absl::UnimplementedError(absl::StrCat("--method e8p does not support ",
                                                 spec.architecture,
                                                 ": it cannot serve experts, latent attention, or "
                                                 "queries and keys that are stored by head"));
  }
  int size = options.group_size.value_or(method.group_size);
  const bool may_shrink = method.has_integers() && !options.group_size;
  const bool packs_rows = method.has_integers() || method.algorithm == Algorithm::kE8p;
  for (const Module* module : ModulesIn(source.layers)) {
    while (may_shrink && module->cols % size != 0 && size > kLeastIntegerGroup) {
      size /= 2;
      LOG(INFO) << "Groups shrink to " << size << ", since " << module->name << " has "
                << module->cols << " inputs";
    }
    const int multiple = std::max(size, kColumnMultiple);
    if (module->cols % multiple != 0) {
      return absl::InvalidArgumentError(
          absl::StrCat(module->name, " has ", module->cols, " inputs, and ",
                       options.group_size ? absl::StrCat("--group-size ", size)
                                          : absl::StrCat("--method ", method.name),
                       " needs a multiple of ", multiple,
                       options.group_size ? "; leave the flag out to get a size that fits" : ""));
    }
    if (packs_rows && module->rows() % kRowMultiple != 0) {
      return absl::InvalidArgumentError(absl::StrCat(module->name, " has ", module->rows(),
                                                     " outputs, and --method ", method.name,
                                                     " needs a multiple of ", kRowMultiple));
    }
  }
  return size;
}

// Other engines expect every linear module to be quantized unless it is listed.
std::vector<std::string> ListPlainModules(const Source& source) {
  const TensorNames& names = source.names;
  absl::flat_hash_set<std::string> known = {names.output, names.base_prefix + names.token_embedding,
                                            names.base_prefix + names.position_embedding};
  for (const Module* module : ModulesIn(source.layers)) known.insert(module->name);
  std::vector<std::string> plain = {names.output};
  for (const auto& [name, tensor] : source.files.tensors()) {
    std::string_view module = name;
    if (tensor.shape.size() == 2 && absl::ConsumeSuffix(&module, ".weight") &&
        !known.contains(module)) {
      plain.emplace_back(module);
    }
  }
  return plain;
}

absl::StatusOr<std::unique_ptr<Backend>> PrepareBackend(const EngineOptions& engine,
                                                        const ModelSpec& spec,
                                                        const CalibrationText& text) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenBackend(engine));
  const bool is_host = backend->device().is_host;
  ABSL_ASSIGN_OR_RETURN(const DType dtype, ChooseDType(engine, spec, is_host));
  // Without a text no attention runs, so any head size will do.
  constexpr OpShapes kAnyShapes = {
      .num_heads = 1, .num_kv_heads = 1, .head_dim = 64, .max_num_tokens = 1, .max_num_seqs = 1};
  ABSL_RETURN_IF_ERROR(backend->Prepare(
      text.tokens.empty() ? kAnyShapes
                          : OpShapesOf(spec, Calibration::Limits(text, is_host), dtype)));
  return backend;
}

class Quantizer {
 public:
  Quantizer(const Source& source, const std::filesystem::path& folder,
            const QuantizeOptions& options, int group_size, Backend& backend, ModelWriter& writer)
      : source_(source),
        folder_(folder),
        options_(options),
        rounding_{options.method.format, group_size, options.scale_rule},
        writer_(writer),
        device_(backend),
        calibration_(source.spec, device_, [&writer] { return writer.Check(); }) {}

  // For each layer in order.
  absl::StatusOr<LayerReport> Run(int layer) {
    const std::vector<const Module*> modules = ModulesIn({&source_.layers[layer], 1});
    absl::flat_hash_set<const StoredTensor*> checked;
    for (const Module* module : modules) {
      if (!checked.insert(module->tensor).second) continue;
      ABSL_RETURN_IF_ERROR(CheckFinite(*module->tensor));
    }
    const bool calibrates = options_.method.algorithm != Algorithm::kNearest;
    ABSL_RETURN_IF_ERROR(calibrates ? RoundCalibrated(layer) : RoundToNearest(layer));

    const Tally tally = writer_.TakeTally();
    const auto root_mean = [&](double sum) { return std::sqrt(sum / tally.num_weights); };
    LayerReport report = {tally.num_weights, tally.source_bytes, tally.bytes,
                          root_mean(tally.weighted_errors.weights)};
    if (calibrates) report.output_error = root_mean(tally.weighted_errors.outputs);
    return report;
  }

 private:
  absl::Status RoundToNearest(int layer) {
    for (const InputGroup& group : source_.layers[layer]) {
      for (const Site& site : group.sites) {
        ABSL_RETURN_IF_ERROR(RoundSite(site, rounding_, {}, device_, writer_));
      }
    }
    return absl::OkStatus();
  }

  absl::Status RoundCalibrated(int layer) {
    {
      // It is opened for each layer, so that its pages do not pile up.
      ABSL_ASSIGN_OR_RETURN(const auto checkpoint, OpenCheckpoint(folder_, {}));
      if (layer == 0) {
        ABSL_RETURN_IF_ERROR(calibration_.Embed(*checkpoint, options_.text));
      }
      ABSL_RETURN_IF_ERROR(calibration_.RunLayer(*checkpoint, layer));
    }
    const LayerOutline& outline = source_.layers[layer];
    if (options_.method.algorithm == Algorithm::kE8p) {
      return QuantizeToE8p(outline, options_.damping, /*seed=*/layer, calibration_, device_,
                           writer_);
    }
    return QuantizeWithAwq(outline, rounding_, source_.spec.gain_offset, calibration_, device_,
                           writer_);
  }

  const Source& source_;
  const std::filesystem::path& folder_;
  const QuantizeOptions& options_;
  const Rounding rounding_;
  ModelWriter& writer_;
  Device device_;
  Calibration calibration_;
};

absl::Status Publish(const Source& source, const std::filesystem::path& folder,
                     const Method& method, int group_size, OutputFolder& out) {
  ABSL_ASSIGN_OR_RETURN(const Config original, Config::Read(folder / "config.json"));
  Json config = original.object();
  config["quantization_config"] =
      DescribeQuantization(method, group_size, ListPlainModules(source));
  if (method.algorithm == Algorithm::kE8p) {
    // Where QuIP-for-all and Aphrodite look.
    ABSL_RETURN_IF_ERROR(WriteNewFile(out.path() / "quantization_config.json",
                                      config["quantization_config"].dump(2) + "\n"));
  }
  return out.Publish(config.dump(2) + "\n");
}

}  // namespace

absl::StatusOr<QuantizeReport> Quantize(const EngineOptions& engine,
                                        const QuantizeOptions& options) {
  const std::filesystem::path& folder = engine.model_folder;
  ABSL_ASSIGN_OR_RETURN(Source source, OpenSource(folder));
  if (!options.text.tokens.empty()) FitRopeToContext(options.text.length, source.spec);
  QuantizeReport report;
  ABSL_ASSIGN_OR_RETURN(report.group_size, ChooseGroupSize(source, options));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<OutputFolder> out,
                        OutputFolder::Begin(options.out, folder, options.overwrite));
  ABSL_RETURN_IF_ERROR(out->CarryOver(folder));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend,
                        PrepareBackend(engine, source.spec, options.text));
  LOG(INFO) << "Quantizing " << source.spec.architecture << " with " << options.method.name
            << " on " << backend->device().name;

  const int num_layers = source.spec.num_layers();
  const int64_t max_tensors = std::ssize(source.files.tensors()) +
                              kMaxTensorsPerModule * std::ssize(ModulesIn(source.layers));
  ModelWriter writer(source.files, {out->path(), options.max_shard_bytes, max_tensors}, [&] {
    return options.on_progress(static_cast<int>(report.layers.size()), num_layers);
  });
  Quantizer quantizer(source, folder, options, report.group_size, *backend, writer);
  for (int layer = 0; layer < num_layers; ++layer) {
    ABSL_ASSIGN_OR_RETURN(const LayerReport done, quantizer.Run(layer));
    report.layers.push_back(done);
    ABSL_RETURN_IF_ERROR(writer.Check());
  }
  ABSL_RETURN_IF_ERROR(writer.Finish());
  ABSL_RETURN_IF_ERROR(Publish(source, folder, options.method, report.group_size, *out));
  for (const auto& [name, tensor] : source.files.tensors()) {
    report.source_bytes += std::ssize(tensor.bytes);
  }
  report.bytes = writer.total_bytes();
  return report;
}

}  // namespace baton
