// Quantizes a plain matrix to FP8 as it is unpacked, so that no second copy of it ever exists.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/formats/quantized_matrix.h"

namespace baton {

// Each row gets the scale that maps its largest magnitude to 448; a slice keeps the whole row's.
// `plain` is finite and must outlive the result, and `cols` is a multiple of 16.
std::shared_ptr<const QuantizedMatrix> RoundToFp8(const WeightPart& plain, int cols);

}  // namespace baton
