#include "kernels/cpu/op_context.h"

namespace baton::cpu {

std::shared_ptr<QuantizerOps> CreateQuantizerOps(const OpContext& /*context*/) { return nullptr; }

}  // namespace baton::cpu
