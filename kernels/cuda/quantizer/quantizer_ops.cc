#include "kernels/cuda/op_context.h"

namespace baton::cuda {

std::shared_ptr<QuantizerOps> CreateQuantizerOps(const OpContext& /*context*/) { return nullptr; }

}  // namespace baton::cuda
