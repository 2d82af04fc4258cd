// QuantizerOps::Run.
#pragma once

#include "kernels/cuda/stream.h"
#include "kernels/quantizer_ops.h"

namespace baton::cuda {

void LaunchItems(const Stream& stream, const ItemOp& op);

}  // namespace baton::cuda
