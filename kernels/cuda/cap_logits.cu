#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;

// Grid: (rows, runs of columns). A row of an odd width is not aligned for wider accesses.
__global__ void __launch_bounds__(kThreads) CapLogitsKernel(const Matrix logits, float softcap) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  float* row = Row<float>(logits, blockIdx.x);
  const int first = blockIdx.y * kPerThread * kThreads + threadIdx.x;
  float values[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int col = first + i * kThreads;
    values[i] = col < logits.cols ? row[col] : 0;
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int col = first + i * kThreads;
    if (col < logits.cols) row[col] = softcap * tanhf(values[i] / softcap);
  }
}

}  // namespace

void LaunchCapLogits(const Stream& stream, const Matrix& logits, float softcap) {
  const dim3 grid(logits.rows, CeilDiv(logits.cols, kPerThread * kThreads));
  Launch(stream, CapLogitsKernel, {grid, kThreads}, logits, softcap);
}

}  // namespace baton::cuda
