// Thin wrappers of the PTX that Ampere and every later GPU have: asynchronous copies to shared
// memory, matrix loads, and the warp-wide tensor-core product.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/vector.cuh"

namespace baton::cuda {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts copying 16 bytes; or, if not `valid`, writing zeros without reading `source`.
__device__ inline void CopyAsync(uint32_t shared, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

// How L2 treats what a copy brings in.
__device__ inline uint64_t CachePolicy(bool evict_first) {
  uint64_t first = 0;
  uint64_t normal = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return evict_first ? first : normal;
}

// The same as CopyAsync, with a policy for L2.
__device__ inline void CopyAsyncWithPolicy(uint32_t shared, const void* source, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared),
               "l"(source), "l"(policy)
               : "memory");
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ inline void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices; lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
__device__ inline uint4 LoadMatrices(uint32_t shared) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared)
               : "memory");
  return m;
}

__device__ inline uint4 LoadMatricesTransposed(uint32_t shared) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared)
               : "memory");
  return m;
}

// c[16x8] += a[16x16] * b[16x8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a: the pairs at (row g, k 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8);
//   b: the pairs at (k 2t, column g), (2t + 8, g);
//   c: (row g, column 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
// Without `volatile`, the compiler may copy it into both arms of a branch on which lanes differ,
// where each arm waits for the other for ever.
template <typename T>
__device__ inline void Mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define BATON_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not read assembly.
  if constexpr (kIsBf16<T>) {
    BATON_MMA("bf16");
  } else {
    BATON_MMA("f16");
  }
#undef BATON_MMA
}

}  // namespace baton::cuda
