// Describes a tensor to Hopper's copy engine (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>
#include <span>

namespace baton::cuda {

// For 16-bit elements, whose boxes land in shared memory with the 128-byte swizzle. Dimensions go
// from the innermost, which has no stride. What lies outside the tensor reads as zero.
CUtensorMap MapSwizzledTensor(void* data, std::span<const uint64_t> sizes,
                              std::span<const uint64_t> byte_strides,
                              std::span<const uint32_t> box);

}  // namespace baton::cuda
