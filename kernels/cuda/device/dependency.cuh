// Programmatic dependent launch (Hopper and later).
//
// A decode step is some 300 kernels of a few microseconds each. Every kernel lets its successor
// start at once; the successor fetches what no kernel writes (weights), and only then waits. So
// launch latency disappears, and memory stays busy while a small kernel runs.
//
// The rule: before WaitForEarlierKernels a kernel reads only what no kernel writes, and writes
// nothing, and every block calls it before it exits, which makes the wait transitive. A kernel that
// waits before it lets the next one start also lets that read what it waited for.
#pragma once

namespace baton::cuda {

__device__ inline void LetNextKernelStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void WaitForEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace baton::cuda
