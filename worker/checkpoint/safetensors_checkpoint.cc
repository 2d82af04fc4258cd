#include "worker/checkpoint/safetensors_checkpoint.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/float16.h"
#include "kernels/formats/fp8_rounding.h"
#include "kernels/formats/named_encodings.h"
#include "worker/checkpoint/importers/module_tensors.h"
#include "worker/checkpoint/importers/quantization.h"
#include "worker/checkpoint/safetensors_folder.h"

namespace baton {
namespace {

// Values of --quantization that name a kind of number, which several producers write.
constexpr std::string_view kKindsOfNumber[] = {"fp8",   "fp8_block", "nvfp4",
                                               "mxfp4", "w4a16",     "w8a16"};

bool IsSameKindOfNumber(const Encoding& a, const Encoding& b) {
  return a.codebook == b.codebook && a.bits == b.bits &&
         (a.codebook != Codebook::kE2M1 || a.scale_type == b.scale_type);
}

// Looks at the tensors that belong to no matrix.
absl::Status CheckLooseTensors(const SafetensorsFolder& files) {
  bool has_cache_scales = false;
  for (const auto& [name, tensor] : files.tensors()) {
    has_cache_scales |= name.ends_with(".k_scale") || name.ends_with(".kv_scale");
    // AWQ divides some activation functions' outputs by such a vector.
    if (std::string_view module = name; absl::ConsumeSuffix(&module, ".scales") &&
                                        !files.Contains(absl::StrCat(module, ".qweight")) &&
                                        !files.Contains(absl::StrCat(module, ".qzeros"))) {
      return absl::UnimplementedError(
          absl::StrCat("tensor ", name, " scales an activation function, which is not supported"));
    }
  }
  LOG_IF(INFO, has_cache_scales) << "The checkpoint's scales for the KV cache are not used: "
                                    "--kv-cache-dtype fp8 stores keys and values unscaled";
  return absl::OkStatus();
}

class SafetensorsCheckpoint final : public Checkpoint {
 public:
  // `kind` is empty or one of kKindsOfNumber.
  SafetensorsCheckpoint(SafetensorsFolder files, std::optional<Quantization> quantization,
                        std::string_view kind)
      : files_(std::move(files)), quantization_(std::move(quantization)), kind_(kind) {}

  bool HasMatrix(std::string_view module) const override {
    return FindWeight(files_, module) != nullptr;
  }

  bool Contains(std::string_view name) const override { return files_.Contains(name); }

  absl::StatusOr<WeightPart> GetMatrix(std::string_view module,
                                       const MatrixShape& shape) const override {
    if (shape.num_slabs > 0) return GetPlain(module, shape);
    const bool is_embedding = shape.is_table && !IsOutputHead(module);
    ModuleTensors tensors(files_, {module, is_embedding}, shape.rows, shape.cols);
    const StoredTensor* weight = FindWeight(files_, module);
    WeightPart part = {.rows = shape.rows};
    if (weight == nullptr || PlainType(*weight).has_value()) {
      ABSL_ASSIGN_OR_RETURN(part, GetPlain(module, shape));
      tensors.Skip("weight");
    } else {
      ABSL_ASSIGN_OR_RETURN(part.quantized, GetQuantized(*weight, tensors));
    }
    if (shape.stays_plain) tensors.Skip("e_score_correction_bias");  // A router's; read apart.
    ABSL_RETURN_IF_ERROR(tensors.CheckNothingIsLeft());
    return part;
  }

  absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const override {
    const int64_t shape[] = {size};
    ABSL_ASSIGN_OR_RETURN(const TensorView tensor, files_.Get(name, shape));
    std::vector<float> values(size);
    for (int i = 0; i < size; ++i) values[i] = LoadElement(tensor.data, tensor.dtype, i);
    return values;
  }

  std::string Sample() const override {
    return files_.Sample() + (quantization_ ? quantization_->Describe() : kind_);
  }

 private:
  bool rounds_to_fp8() const { return !quantization_ && !kind_.empty(); }

  absl::StatusOr<WeightPart> GetPlain(std::string_view module, const MatrixShape& shape) const {
    WeightPart part = {.rows = shape.rows, .row_stride = shape.cols};
    std::vector<int64_t> extents = {shape.rows, shape.cols};
    if (shape.transposed) {
      std::swap(extents[0], extents[1]);
      part.row_stride = 1;
      part.col_stride = shape.rows;
    }
    if (shape.num_slabs > 0) extents = {shape.num_slabs, shape.rows / shape.num_slabs, shape.cols};
    const std::string name = absl::StrCat(module, shape.num_slabs > 0 ? "" : ".weight");
    ABSL_ASSIGN_OR_RETURN(const TensorView tensor, files_.Get(name, extents));
    part.data = tensor.data;
    part.dtype = tensor.dtype;
    if (!rounds_to_fp8() || shape.is_table || shape.stays_plain || shape.cols % 16 != 0)
      return part;
    ABSL_RETURN_IF_ERROR(CheckFinite(*files_.Find(name)));
    return WeightPart{.rows = shape.rows, .quantized = RoundToFp8(part, shape.cols)};
  }

  absl::StatusOr<std::shared_ptr<const QuantizedMatrix>> GetQuantized(
      const StoredTensor& weight, ModuleTensors& tensors) const {
    if (!quantization_) {
      return absl::InvalidArgumentError(
          absl::StrCat("tensor ", weight.name, " has type ", weight.dtype,
                       ", but config.json has no quantization_config"));
    }
    ABSL_ASSIGN_OR_RETURN(auto matrix, quantization_->Import(weight.name, tensors));
    if (const auto wanted = FindEncoding(kind_);
        wanted && !IsSameKindOfNumber(matrix->encoding(), *wanted)) {
      return absl::InvalidArgumentError(
          absl::StrCat("tensor ", weight.name, " is not ", kind_, "; leave out --quantization"));
    }
    return matrix;
  }

  const SafetensorsFolder files_;
  const std::optional<Quantization> quantization_;
  const std::string kind_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenSafetensorsCheckpoint(
    const std::filesystem::path& folder, std::string_view flag) {
  ABSL_ASSIGN_OR_RETURN(SafetensorsFolder files, SafetensorsFolder::Open(folder));
  ABSL_ASSIGN_OR_RETURN(std::optional<Quantization> quantization, Quantization::Read(folder));
  if (quantization) {
    if (quantization->IsCalled(flag)) flag = {};
    if (!flag.empty() && std::ranges::count(kKindsOfNumber, flag) == 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("--quantization ", flag, " disagrees with the checkpoint, which is ",
                       quantization->method(), "; leave the flag out"));
    }
    ABSL_RETURN_IF_ERROR(CheckLooseTensors(files));
    // A configuration may be about the KV cache alone.
    const auto is_plain = [](const auto& entry) { return PlainType(entry.second).has_value(); };
    if (std::ranges::all_of(files.tensors(), is_plain)) quantization.reset();
  }
  if (!quantization && !flag.empty() && flag != "fp8") {
    return absl::InvalidArgumentError(
        absl::StrCat("--quantization ", flag, " needs a checkpoint that is quantized so, and ",
                     folder.string(), " is plain; only fp8 can be made while loading"));
  }
  return std::make_unique<SafetensorsCheckpoint>(std::move(files), std::move(quantization), flag);
}

}  // namespace baton
