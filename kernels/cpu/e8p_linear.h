// The Linear op over E8P weights, which keep the layout of their files. For the thread that leads
// `pool`. An output's bits depend neither on the batch nor on the number of threads.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/formats/e8p_matrix.h"

namespace baton::cpu {

absl::StatusOr<LoadedWeight> LoadE8pWeight(std::span<const E8pMatrix* const> parts,
                                           ThreadPool& pool);

// For any number of input rows.
size_t E8pWorkspaceBytes(const Weight& weight);

void E8pLinear(const LinearArgs& args, float* workspace, ThreadPool& pool);

}  // namespace baton::cpu
