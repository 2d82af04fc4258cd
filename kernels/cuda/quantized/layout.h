// What Weight::layout points to on this back end, and how a quantized weight gets there.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/quantized/tile.h"
#include "kernels/cuda/weight_uploader.h"

namespace baton::cuda {

// One of the two is set.
struct QuantizedLayout {
  std::vector<Segment> segments;
  // [rows], on the device. Weight::data is then row-major E4M3, as FP8 tensor cores read it.
  const float* fp8_scales = nullptr;
};

inline const QuantizedLayout& LayoutOf(const Weight& weight) {
  static const QuantizedLayout kPlain;
  return weight.layout == nullptr ? kPlain : *static_cast<const QuantizedLayout*>(weight.layout);
}

using Allocator = std::function<absl::StatusOr<Buffer>(size_t bytes)>;

// Whether the weight is meant for FP8 inputs, and has a shape and scales that allow them.
bool SuitsFp8Gemm(const WeightSource& source);

// Both return when the weight is on the device. Tiles decode to `dtype`.
absl::StatusOr<LoadedWeight> LoadAsFp8(const WeightSource& source, const Allocator& allocate,
                                       WeightUploader& uploader);
absl::StatusOr<LoadedWeight> LoadAsTiles(const WeightSource& source, DType dtype,
                                         const Allocator& allocate, WeightUploader& uploader);

}  // namespace baton::cuda
