// Model files. The weights' bytes are made here, so that an input is small and all structure.
#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "kernels/formats/decode.h"
#include "proto/json.h"
#include "router/served_model.h"
#include "tests/fuzz/targets.h"
#include "tests/support/safetensors_file.h"
#include "tests/support/temp_dir.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/model_card.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/model/weights.h"

namespace baton {
namespace {

constexpr int64_t kMaxDataBytes = 16 << 20;

// Reads the end of every matrix that it hands out, as a back end would.
class ReadingCheckpoint : public Checkpoint {
 public:
  explicit ReadingCheckpoint(const Checkpoint& files) : files_(files) {}

  bool HasMatrix(std::string_view module) const override { return files_.HasMatrix(module); }
  bool Contains(std::string_view name) const override { return files_.Contains(name); }
  std::string Sample() const override { return files_.Sample(); }

  absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const override {
    ABSL_ASSIGN_OR_RETURN(std::vector<float> values, files_.GetVector(name, size));
    CHECK(std::cmp_equal(values.size(), size));
    return values;
  }

  absl::StatusOr<WeightPart> GetMatrix(std::string_view module,
                                       const MatrixShape& shape) const override {
    ABSL_ASSIGN_OR_RETURN(WeightPart part, files_.GetMatrix(module, shape));
    CHECK_EQ(part.rows, shape.rows);
    const WeightPart last = Slice(part, shape.cols, {shape.rows - 1, 1}, {0, shape.cols});
    if (last.quantized != nullptr) {
      CHECK(std::cmp_equal(Dequantize(*last.quantized, shape.cols).size(), shape.cols));
    } else if (last.data != nullptr) {
      const int64_t end = ((shape.cols - 1) * last.col_stride + 1) * SizeOf(last.dtype);
      [[maybe_unused]] const char byte = static_cast<const volatile char*>(last.data)[end - 1];
    }
    return part;
  }

 private:
  const Checkpoint& files_;
};

// All that a worker and a router read of a model before they allocate for it.
absl::Status ReadModel(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(path));
  ABSL_ASSIGN_OR_RETURN(const auto files, OpenCheckpoint(path, {}));
  const ReadingCheckpoint checkpoint(*files);
  for (const int size : {1, 2}) {
    const absl::StatusOr<Shard> shard = PlanShard(spec, size - 1, size);
    CHECK(shard.ok() || size > 1);
    if (!shard.ok()) continue;
    ABSL_RETURN_IF_ERROR(ForecastWeightBytes(spec, checkpoint, *shard, std::nullopt).status());
  }
  CHECK(!checkpoint.Sample().empty());
  const ModelCardOverrides overrides = {
      .name = "model", .max_model_len = spec.max_context, .vocab_size = spec.vocab_size};
  ABSL_ASSIGN_OR_RETURN(v1::ModelCard card, ReadModelCard(path, overrides));
  ABSL_ASSIGN_OR_RETURN(const auto model, ServedModel::Load(std::move(card)));
  return model->tokenizer().Encode("a b <s>ab é").status();
}

// For the importers, whose seeds hold one matrix and no whole model.
absl::Status ReadMatrix(const std::filesystem::path& folder, const Config& matrix) {
  ABSL_ASSIGN_OR_RETURN(const auto module, matrix.Get<std::string>("module"));
  ABSL_ASSIGN_OR_RETURN(const int rows, matrix.GetSize("rows"));
  ABSL_ASSIGN_OR_RETURN(const int cols, matrix.GetSize("cols"));
  ABSL_ASSIGN_OR_RETURN(const auto files, OpenCheckpoint(folder, {}));
  return ReadingCheckpoint(*files).GetMatrix(module, {rows, cols}).status();
}

// A tensor starts with its "bytes", and the rest of it is zero. False if they are too large.
bool WriteTensors(const Json& tensors, const TempDir& folder) {
  Json header = Json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors.items()) {
    const auto dtype = tensor.at("dtype").get<std::string>();
    int64_t size = dtype.ends_with("64") ? 8 : dtype.ends_with("32") ? 4 : 1;
    if (dtype.ends_with("16")) size = 2;
    for (const Json& extent : tensor.at("shape")) {
      size *= JsonAs<int32_t>(extent, "an extent").value_or(-1);
      if (size < 0 || size + std::ssize(data) > kMaxDataBytes) return false;
    }
    const size_t begin = data.size();
    for (const Json& byte : tensor.at("bytes")) {
      data.push_back(static_cast<char>(JsonAs<int32_t>(byte, "a byte").value_or(0)));
    }
    data.resize(begin + size);
    header[name] = {
        {"dtype", dtype}, {"shape", tensor.at("shape")}, {"data_offsets", {begin, data.size()}}};
  }
  folder.Write("model.safetensors", RawSafetensorsFile(DumpJson(header), data));
  return true;
}

// False if the description is not well formed.
bool WriteFolder(const Json& description, const TempDir& folder) try {
  for (const char* name :
       {"config.json", "generation_config.json", "quantize_config.json", "hf_quant_config.json"}) {
    if (description.contains(name)) folder.Write(name, DumpJson(description[name]));
  }
  return WriteTensors(description.at("tensors"), folder);
} catch (const Json::exception&) {
  return false;
}

}  // namespace

bool FuzzSafetensors(std::string_view input) {
  const auto tensors = ParseSafetensors(input, "the file");
  if (!tensors.ok()) {
    CHECK(tensors.status().message().find("the file") != std::string_view::npos);
    return false;
  }
  for (const StoredTensor& tensor : *tensors) {
    CHECK(tensor.bytes.begin() >= input.begin() && tensor.bytes.end() <= input.end());
  }
  return true;
}

bool FuzzCheckpoint(std::string_view input) {
  const absl::StatusOr<Json> description = ParseJson(input, "input");
  const TempDir folder;
  if (!description.ok() || !WriteFolder(*description, folder)) return false;
  const Json* matrix = FindMember(*description, "matrix");
  if (matrix == nullptr || !matrix->is_object()) return ReadModel(folder.path()).ok();
  return ReadMatrix(folder.path(), Config::FromObject(*matrix, "matrix")).ok();
}

bool FuzzGguf(std::string_view input) {
  const TempDir folder;
  const std::filesystem::path path = folder.Write("model.gguf", input);
  if (ReadModel(path).ok()) return true;
  std::filesystem::resize_file(path, input.size() + kMaxDataBytes);
  return ReadModel(path).ok();
}

}  // namespace baton
