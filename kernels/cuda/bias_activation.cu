#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/fp8_rows.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxRowThreads = 1024;

// What a vector of the output is made from.
struct Operands {
  uint4 value;
  uint4 gated;
};

template <typename T>
__device__ Operands Load(const LinearArgs& args, const BareProduct& product, int row, int col) {
  const T* first = Row<T>(product.matrix, row) + (product.interleaved ? 2 * col : col);
  const int distance = product.interleaved ? kVectorSize : args.out.cols;
  return {LoadPacked(first), args.gated ? LoadPacked(first + distance) : uint4{}};
}

template <typename T>
__device__ uint4 Finish(const LinearArgs& args, const Operands& operands, int col) {
  const auto add_bias = [&](uint4 packed, int weight_row) {
    const Floats y = Unpack<T>(packed);
    return args.bias == nullptr ? y : y + LoadVector(args.bias + weight_row);
  };
  Floats y = add_bias(operands.value, col);
  // Most models' activation, taken out of the loop.
  if (args.activation == Activation::kSilu) {
#pragma unroll
    for (float& value : y.values) value = Activate(Activation::kSilu, value);
  } else if (args.activation != Activation::kNone) {
#pragma unroll
    for (float& value : y.values) value = Activate(args.activation, value);
  }
  return Pack<T>(args.gated ? y * add_bias(operands.gated, args.out.cols + col) : y);
}

// One thread per vector of the output.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    BiasActivationKernel(const LinearArgs args, const BareProduct product) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  const uint32_t vectors_per_row = args.out.cols / kVectorSize;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const int row = index / vectors_per_row;
  const int col = index % vectors_per_row * kVectorSize;
  if (row >= args.out.rows) return;
  StorePacked(Row<T>(args.out, row) + col, Finish<T>(args, Load<T>(args, product, row, col), col));
}

// One block per row, which stays in registers until its scale is known.
template <typename T, int kVectorsPerThread>
__global__ void __launch_bounds__(kMaxRowThreads)
    BiasActivationFp8Kernel(const LinearArgs args, const BareProduct product, const Fp8Rows out) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  Operands operands[kVectorsPerThread];
  uint4 y[kVectorsPerThread];
  ForEachVector<kVectorsPerThread>(args.out.cols, [&](int i, int col) {
    operands[i] = Load<T>(args, product, blockIdx.x, col);
  });
  ForEachVector<kVectorsPerThread>(
      args.out.cols, [&](int i, int col) { y[i] = Finish<T>(args, operands[i], col); });
  StoreFp8Row<T>(out, blockIdx.x, args.out.cols, y);
}

}  // namespace

void LaunchBiasActivation(const Stream& stream, const LinearArgs& args, const BareProduct& product,
                          const Fp8Rows& fp8_out) {
  const int vectors_per_row = args.out.cols / kVectorSize;
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    if (fp8_out.codes == nullptr) {
      const dim3 grid(CeilDiv<int64_t>(int64_t{args.out.rows} * vectors_per_row, kThreads));
      return Launch(stream, BiasActivationKernel<T>, {grid, kThreads}, args, product);
    }
    constexpr int kVectorsPerThread = kMaxRowWidth / (kMaxRowThreads * kVectorSize);
    const int threads = RoundUp(CeilDiv(vectors_per_row, kVectorsPerThread), kWarpSize);
    Launch(stream, BiasActivationFp8Kernel<T, kVectorsPerThread>, {dim3(args.out.rows), threads},
           args, product, fp8_out);
  });
}

}  // namespace baton::cuda
