// Turns the parts of a weight into tiles, on the host. Safe from any thread.
#pragma once

#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/quantized/tile.h"

namespace baton::cuda {

// A segment before it has device memory.
struct SegmentSource {
  Segment segment;
  std::span<const WeightPart> parts;
  std::span<const int32_t> input_columns;
};

// Divides a weight into as few segments as it can. They refer to `source`.
std::vector<SegmentSource> PlanSegments(const WeightSource& source, DType dtype);

// Fills one band: Segment::band_bytes() of `tiles`, and kBandRows of `row_scales`.
void PackBand(const SegmentSource& source, int band, DType dtype, char* tiles, float* row_scales);

}  // namespace baton::cuda
