#include "kernels/cuda/mailbox.h"

#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWordsPerThread = 8;
// The kernels copy this much in one trip over the bus. A copy engine takes anything larger.
constexpr size_t kMaxKernelBytes = sizeof(uint32_t) * kThreads * kWordsPerThread;

__device__ void CopyWords(const HostCopy& copy) {
  const auto count = static_cast<int>(copy.bytes / sizeof(uint32_t));
  uint32_t words[kWordsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    const int index = i * kThreads + threadIdx.x;
    if (index < count) words[i] = __ldcv(static_cast<const uint32_t*>(copy.from) + index);
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    const int index = i * kThreads + threadIdx.x;
    if (index < count) static_cast<uint32_t*>(copy.to)[index] = words[i];
  }
}

__global__ void __launch_bounds__(kThreads) PostKernel(const HostCall call, Mailbox* mailbox) {
  LetNextKernelStart();
  WaitForEarlierKernels();
#pragma unroll
  for (const HostCopy& input : call.inputs) CopyWords(input);
  __syncthreads();
  if (threadIdx.x != 0) return;
  mailbox->function = call.function;
  mailbox->argument = call.argument;
  __threadfence_system();
  *static_cast<volatile uint32_t*>(&mailbox->is_pending) = 1;
}

__global__ void __launch_bounds__(kThreads)
    AwaitKernel(const HostCopy result, const Mailbox* mailbox) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  if (threadIdx.x == 0) {
    while (*static_cast<const volatile uint32_t*>(&mailbox->is_pending) != 0) {
    }
    __threadfence_system();
  }
  __syncthreads();
  CopyWords(result);
}

void CopyByEngine(const Stream& stream, const HostCopy& copy) {
  Check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream.handle),
        "copying for a host call");
}

}  // namespace

void LaunchPostCall(const Stream& stream, const HostCall& call, Mailbox* mailbox) {
  HostCall rest = call;
  for (HostCopy& input : rest.inputs) {
    if (input.bytes <= kMaxKernelBytes) continue;
    CopyByEngine(stream, input);
    input = {};
  }
  Launch(stream, PostKernel, {dim3(1), kThreads}, rest, mailbox);
}

void LaunchAwaitCall(const Stream& stream, const HostCopy& result, const Mailbox* mailbox) {
  const bool is_small = result.bytes <= kMaxKernelBytes;
  Launch(stream, AwaitKernel, {dim3(1), kThreads}, is_small ? result : HostCopy(), mailbox);
  if (!is_small) CopyByEngine(stream, result);
}

}  // namespace baton::cuda
