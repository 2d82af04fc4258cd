// Thin wrappers of Hopper's own PTX: transaction barriers, the tensor copy engine (TMA), and
// clusters of blocks.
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

// Copies the box at (col, row) of a matrix, likewise.
__device__ inline void TmaLoad2d(uint32_t shared, const CUtensorMap& map, int col, int row,
                                 const TransactionBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address())
      : "memory");
}

__device__ inline void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies contiguous bytes; their number and both addresses are multiples of 16.
__device__ inline void BulkLoad(uint32_t shared, const void* source, int bytes,
                                const TransactionBarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared),
      "l"(source), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// A barrier for all threads of the cluster.
template <bool kOrdersMemory = true>
__device__ inline void SyncCluster() {
  if constexpr (kOrdersMemory) asm volatile("barrier.cluster.arrive;" ::: "memory");
  if constexpr (!kOrdersMemory) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// Reads the shared memory of the cluster's block `rank`.
__device__ inline float4 LoadFromCluster(uint32_t shared, int rank) {
  uint32_t address = 0;
  float4 values;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared), "r"(rank));
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "r"(address)
               : "memory");
  return values;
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

}  // namespace baton::cuda
