// Views of a part of a quantized matrix, for the shards of a model. Safe from any thread.
#pragma once

#include <memory>

#include "kernels/formats/quantized_matrix.h"

namespace baton {

// The matrix that has `rows` of `matrix`, and multiplies only its `inputs`, renumbered from 0.
// Any cut keeps every value exactly.
//
// A cut through a group keeps the whole group, with zero for the inputs beyond it. If the columns
// are sorted by group, a range of inputs has a few columns in every group. Those are then gathered
// into groups of 32 where that is smaller, so a slice's group size may differ from its matrix's.
std::shared_ptr<const QuantizedMatrix> SliceMatrix(std::shared_ptr<const QuantizedMatrix> matrix,
                                                   Range rows, Range inputs);

}  // namespace baton
