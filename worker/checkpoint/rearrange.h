// Changes to a weight's part that strides cannot express. Safe from any thread.
#pragma once

#include <cstddef>
#include <deque>
#include <vector>

#include "kernels/backend.h"
#include "kernels/tensor.h"

namespace baton {

// Memory that parts refer to, and which must outlive them.
using PartStorage = std::deque<std::vector<std::byte>>;

// The part whose row i is row `rows[i]` of `part`, which has `cols` inputs. Every value is kept.
WeightPart PickRows(const WeightPart& part, int cols, std::vector<int> rows, PartStorage& storage);

// A quantized part's values as `dtype`. A plain part is returned as it is.
WeightPart MakePlain(const WeightPart& part, int cols, DType dtype, PartStorage& storage);

}  // namespace baton
