// Thin wrappers of Hopper's own PTX: transaction barriers, the tensor copy engine (TMA), and the
// asynchronous product of a warpgroup (four warps).
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/device/reduce.cuh"

namespace baton::cuda {

inline constexpr int kWarpgroupSize = 128;

// Tells the compiler that `value` is the same in every lane, so that what follows from it is
// computed once per warp, in uniform registers.
__device__ inline uint32_t Uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// Lives in shared memory. A phase ends when all arrivals, and all bytes expected, have come.
class TransactionBarrier {
 public:
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void ArriveAndExpect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
  __device__ void Wait(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// Orders this thread's ordinary shared-memory writes before the TMA's and tensor cores' accesses.
__device__ inline void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Copies the box at (0, 0, 0, outer) of a four-dimensional tensor. What is out of range is zero.
__device__ inline void TmaLoad4d(uint32_t shared, const CUtensorMap& map, int outer,
                                 const TransactionBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {0, 0, 0, %2}], [%3];" ::"r"(shared),
      "l"(&map), "r"(outer), "r"(barrier.address())
      : "memory");
}

__device__ inline void NamedBarrierSync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void NamedBarrierArrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kRegisters>
__device__ inline void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes an operand in shared memory that is made of 1 KiB atoms: 8 rows of 128 bytes, with the
// TMA's 128-byte swizzle. `row_stride` is the bytes to the atom of the next 8 rows, and
// `column_stride` to the atom of the next 128 bytes of the same rows.
__device__ inline uint64_t SwizzledOperand(uint32_t shared, uint32_t column_stride,
                                           uint32_t row_stride) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  const uint32_t low = Uniform((shared & 0x3FFFF) >> 4 | (column_stride >> 4) << 16);
  return low | uint64_t{row_stride >> 4} << 32 | kSwizzle128;
}

__device__ inline uint64_t AdvanceOperand(uint64_t operand, uint32_t bytes) {
  return (operand & 0xFFFFFFFF00000000) | (static_cast<uint32_t>(operand) + (bytes >> 4));
}

// Comes before a batch of products whose registers ordinary instructions have touched.
__device__ inline void BeginWgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void CommitWgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving accesses to `c` across this point: it cannot see that the tensor
// cores write them until the wait.
__device__ inline void PinRegisters(float (&c)[16][4]) {
#pragma unroll
  for (int i = 0; i < 64; ++i) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

// Waits until at most kPending committed batches are unfinished; `c` is what the others wrote.
template <int kPending>
__device__ inline void WaitForWgmmas(float (&c)[16][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  PinRegisters(c);
}

// Starts c[64x128] = a[64x16] * b[16x128] (+ c if `accumulate`). Each warp holds 16 rows of `a`
// and of `c`, laid out as for Mma. The rows of `b` in memory are its columns, or with kRowMajorB
// its rows.
template <typename T, bool kRowMajorB>
__device__ inline void Wgmma(float (&c)[16][4], uint4 a, uint64_t b, bool accumulate) {
#define BATON_TILE(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define BATON_WGMMA(type)                                                                         \
  asm volatile(                                                                                   \
      "{\n"                                                                                       \
      ".reg .pred accumulate;\n"                                                                  \
      "setp.ne.b32 accumulate, %69, 0;\n"                                                         \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                                \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"                   \
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"          \
      " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"          \
      " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"         \
      " {%64, %65, %66, %67}, %68, accumulate, 1, 1, %70;\n"                                      \
      "}"                                                                                         \
      : BATON_TILE(0), BATON_TILE(1), BATON_TILE(2), BATON_TILE(3), BATON_TILE(4), BATON_TILE(5), \
        BATON_TILE(6), BATON_TILE(7), BATON_TILE(8), BATON_TILE(9), BATON_TILE(10),               \
        BATON_TILE(11), BATON_TILE(12), BATON_TILE(13), BATON_TILE(14), BATON_TILE(15)            \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(static_cast<int>(accumulate)),        \
        "n"(static_cast<int>(kRowMajorB)))
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not read assembly.
  if constexpr (kIsBf16<T>) {
    BATON_WGMMA("bf16");
  } else {
    BATON_WGMMA("f16");
  }
#undef BATON_WGMMA
#undef BATON_TILE
}

}  // namespace baton::cuda
