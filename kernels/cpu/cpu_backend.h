// The CPU back end: threaded SIMD kernels, with the instruction set chosen at run time.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace baton {

// `num_threads` 0 means one per core that the process may use.
std::unique_ptr<Backend> CreateCpuBackend(int num_threads);

// The same, but each op runs before its call returns, with the caller as one of the threads.
std::unique_ptr<Backend> CreateSynchronousCpuBackend(int num_threads);

}  // namespace baton
