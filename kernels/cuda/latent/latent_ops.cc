#include "kernels/cuda/op_context.h"

namespace baton::cuda {

std::shared_ptr<LatentOps> CreateLatentOps(const OpContext& /*context*/) { return nullptr; }

}  // namespace baton::cuda
