#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 256;

// One thread per vector of the output.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    BiasActivationKernel(const LinearArgs args, const Matrix product) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  const uint32_t vectors_per_row = args.out.cols / kVectorSize;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const int row = index / vectors_per_row;
  const int col = index % vectors_per_row * kVectorSize;
  if (row >= args.out.rows) return;

  const auto load = [&](int product_col) {
    const Floats y = LoadVector(Row<T>(product, row) + product_col);
    return args.bias == nullptr ? y : y + LoadVector(args.bias + product_col);
  };
  Floats y = load(col);
  const Floats up = args.gated ? load(args.out.cols + col) : Floats{} + 1.0F;
#pragma unroll
  for (float& value : y.values) value = Activate(args.activation, value);
  StoreVector(Row<T>(args.out, row) + col, y * up);
}

}  // namespace

void LaunchBiasActivation(const Stream& stream, const LinearArgs& args, const Matrix& product) {
  const int64_t vectors = int64_t{args.out.rows} * (args.out.cols / kVectorSize);
  const dim3 grid(CeilDiv<int64_t>(vectors, kThreads));
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    Launch(stream, BiasActivationKernel<T>, {grid, kThreads}, args, product);
  });
}

}  // namespace baton::cuda
