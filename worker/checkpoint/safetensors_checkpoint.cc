#include "worker/checkpoint/safetensors_checkpoint.h"

#include <cstdint>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/float16.h"
#include "worker/checkpoint/safetensors_folder.h"

namespace baton {
namespace {

class SafetensorsCheckpoint final : public Checkpoint {
 public:
  explicit SafetensorsCheckpoint(SafetensorsFolder files) : files_(std::move(files)) {}

  bool HasMatrix(std::string_view module) const override {
    return Contains(absl::StrCat(module, ".weight"));
  }

  bool Contains(std::string_view name) const override { return files_.Contains(name); }

  absl::StatusOr<WeightPart> GetMatrix(std::string_view module,
                                       const MatrixShape& shape) const override {
    WeightPart part = {.rows = shape.rows, .row_stride = shape.cols};
    int64_t extents[] = {shape.rows, shape.cols};
    if (shape.transposed) {
      std::swap(extents[0], extents[1]);
      part.row_stride = 1;
      part.col_stride = shape.rows;
    }
    ABSL_ASSIGN_OR_RETURN(const TensorView tensor,
                          files_.Get(absl::StrCat(module, ".weight"), extents));
    part.data = tensor.data;
    part.dtype = tensor.dtype;
    return part;
  }

  absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const override {
    const int64_t shape[] = {size};
    ABSL_ASSIGN_OR_RETURN(const TensorView tensor, files_.Get(name, shape));
    std::vector<float> values(size);
    for (int i = 0; i < size; ++i) values[i] = LoadElement(tensor.data, tensor.dtype, i);
    return values;
  }

  std::string Sample() const override { return files_.Sample(); }

  std::optional<size_t> stored_bytes() const override { return std::nullopt; }

 private:
  const SafetensorsFolder files_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenSafetensorsCheckpoint(
    const std::filesystem::path& folder, std::string_view quantization) {
  if (!quantization.empty()) return absl::UnimplementedError("--quantization needs dummy weights");
  ABSL_ASSIGN_OR_RETURN(SafetensorsFolder files, SafetensorsFolder::Open(folder));
  return std::make_unique<SafetensorsCheckpoint>(std::move(files));
}

}  // namespace baton
