#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 512;

// One block per token. A quantized table adds nothing here.
template <typename T>
__global__ void EmbedKernel(const EmbedArgs args) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  const int row = blockIdx.x;
  const int entry = args.token_table[args.token_indices[row]] - args.first_token;
  const bool is_held = args.table.layout == nullptr && entry >= 0 && entry < args.table.rows;
  for (int col = threadIdx.x * kVectorSize; col < args.out.cols; col += kThreads * kVectorSize) {
    Floats x = is_held ? LoadVector(Row<T>(args.table, entry) + col) * args.scale : Floats{};
    if (args.position_table.data != nullptr && args.position_table.layout == nullptr) {
      x = x + LoadVector(Row<T>(args.position_table, args.positions[row]) + col);
    }
    StoreVector(Row<T>(args.out, row) + col, x);
  }
}

// One block per row.
template <typename T>
__global__ void ScaleKernel(const Matrix matrix, float scale) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  T* row = Row<T>(matrix, blockIdx.x);
  for (int col = threadIdx.x * kVectorSize; col < matrix.cols; col += kThreads * kVectorSize) {
    StoreVector(row + col, LoadVector(row + col) * scale);
  }
}

}  // namespace

void LaunchScale(const Stream& stream, const Matrix& matrix, float scale) {
  WithElementType(matrix.dtype, [&]<typename T>(T) {
    Launch(stream, ScaleKernel<T>, {dim3(matrix.rows), kThreads}, matrix, scale);
  });
}

void LaunchEmbed(const Stream& stream, const EmbedArgs& args) {
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    Launch(stream, EmbedKernel<T>, {dim3(args.out.rows), kThreads}, args);
  });
}

}  // namespace baton::cuda
