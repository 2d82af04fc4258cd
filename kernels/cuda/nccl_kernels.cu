#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/nccl_kernels.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kColsPerBlock = 8 * kThreads;

template <typename T>
__global__ void SumInOrderKernel(T* out, const T* terms, size_t count, int num_ranks) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  const size_t first = (size_t{blockIdx.x} * kThreads + threadIdx.x) * kVectorSize;
  if (first >= count) return;
  Floats sum = LoadVector(terms + first);
  for (int rank = 1; rank < num_ranks; ++rank) sum = sum + LoadVector(terms + rank * count + first);
  StoreVector(out + first, sum);
}

// The grid is [runs of columns, rows, ranks].
__global__ void PlaceSideBySideKernel(const AllGatherArgs args) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  const int row = blockIdx.y;
  const int rank = blockIdx.z;
  const int cols = min(args.stride, args.out.cols - rank * args.stride);
  const float* in =
      args.scratch + int64_t{rank} * args.out.rows * args.stride + int64_t{row} * cols;
  float* out = Row<float>(args.out, row) + rank * args.stride;
  const int first = blockIdx.x * kColsPerBlock;
  const int end = min(first + kColsPerBlock, cols);
  for (int col = first + threadIdx.x; col < end; col += kThreads) out[col] = in[col];
}

}  // namespace

void LaunchSumInOrder(const Stream& stream, void* out, const void* terms, size_t count,
                      int num_ranks, DType dtype) {
  const dim3 grid(CeilDiv<size_t>(count, kThreads * kVectorSize));
  WithElementType(dtype, [&]<typename T>(T) {
    Launch(stream, SumInOrderKernel<T>, {grid, kThreads}, static_cast<T*>(out),
           static_cast<const T*>(terms), count, num_ranks);
  });
}

void LaunchPlaceSideBySide(const Stream& stream, const AllGatherArgs& args) {
  const dim3 grid(CeilDiv(args.stride, kColsPerBlock), args.out.rows,
                  CeilDiv(args.out.cols, args.stride));
  Launch(stream, PlaceSideBySideKernel, {grid, kThreads}, args);
}

}  // namespace baton::cuda
