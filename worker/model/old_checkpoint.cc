// Decoder::Load for callers that have not moved to OpenCheckpoint.
#include "absl/status/status_macros.h"
#include "kernels/float16.h"
#include "worker/model/decoder.h"

namespace baton {
namespace {

class OldCheckpoint final : public Checkpoint {
 public:
  OldCheckpoint(const Checkpoint* files, DType dtype) : files_(files), dtype_(dtype) {}
  bool Contains(std::string_view name) const override { return files_ && files_->Contains(name); }
  absl::StatusOr<WeightPart> GetMatrix(std::string_view module,
                                       const MatrixShape& shape) const override {
    WeightPart part = {.dtype = dtype_, .rows = shape.rows, .row_stride = shape.cols};
    part.random_seed = std::hash<std::string_view>()(module);
    if (files_ == nullptr) return part;
    int64_t extents[] = {shape.rows, shape.cols};
    if (shape.transposed) {
      std::swap(extents[0], extents[1]);
      part.row_stride = 1;
      part.col_stride = shape.rows;
    }
    ABSL_ASSIGN_OR_RETURN(const auto tensor, files_->Get(std::string(module) + ".weight", extents));
    part.data = tensor.data;
    part.dtype = tensor.dtype;
    return part;
  }
  absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const override {
    std::vector<float> values(size, name.ends_with(".bias") ? 0 : 1);
    if (files_ == nullptr) return values;
    const int64_t shape[] = {size};
    ABSL_ASSIGN_OR_RETURN(const auto tensor, files_->Get(name, shape));
    for (int i = 0; i < size; ++i) values[i] = LoadElement(tensor.data, tensor.dtype, i);
    return values;
  }

 private:
  const Checkpoint* files_;
  DType dtype_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Decoder>> Decoder::Load(const ModelSpec& spec,
                                                       const Checkpoint* checkpoint,
                                                       Backend& backend,
                                                       const DecoderLimits& limits) {
  return Load(spec, OldCheckpoint(checkpoint, spec.dtype), backend, limits);
}

}  // namespace baton
