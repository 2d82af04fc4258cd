// The CPU's collective: ranks on one host exchange their matrices through memory that they share.
// collective.h has the thread rules.
//
// The memory is an anonymous file of rank 0's, which the others open through /proc. It has no name
// in any file system, so it goes with the last rank however that ends.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/collective.h"
#include "kernels/cpu/stream.h"

namespace baton::cpu {

// Its ops run on `stream`.
absl::StatusOr<std::unique_ptr<Collective>> CreateSharedMemoryCollective(
    const CollectiveOptions& options, Stream& stream);

}  // namespace baton::cpu
