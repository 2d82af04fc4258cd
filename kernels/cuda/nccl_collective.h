// The CUDA back end's collective. collective.h has the thread rules.
//
// NCCL's kernels are safe among those of device/dependency.cuh. They are launched plainly, so they
// start only once the kernel before has finished; and the kernel after waits for them as for any.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/collective.h"
#include "kernels/cuda/stream.h"

namespace baton::cuda {

// `backend` is prepared, and `stream` is its own. The GPU is the calling thread's current one.
absl::StatusOr<std::unique_ptr<Collective>> CreateNcclCollective(const CollectiveOptions& options,
                                                                 Backend& backend,
                                                                 const Stream& stream,
                                                                 bool batch_invariant);

}  // namespace baton::cuda
