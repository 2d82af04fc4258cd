#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/fp8_rows.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kMaxThreads = 1024;

// Leaves in `x` what is to be normalised, for an op with delta_gain or norm_before_add.
template <typename T, int kVectorsPerThread>
__device__ void AddWithOptions(const AddNormArgs& args, int row, uint4 (&x)[kVectorsPerThread]) {
  const int cols = args.out.cols;
  const T* delta = Row<T>(args.delta, row);
  T* residual = Row<T>(args.residual, row);
  float scale = 1;
  if (args.delta_gain != nullptr) {
    float squares = 0;
    ForEachVector<kVectorsPerThread>(cols, [&](int, int col) {
      const Floats values = LoadVector(delta + col);
      squares += Sum(values * values);
    });
    scale = rsqrtf(BlockReduce(squares, Plus{}) / cols + args.epsilon);
  }
  ForEachVector<kVectorsPerThread>(cols, [&](int i, int col) {
    const uint4 before = LoadPacked(residual + col);
    Floats added = LoadVector(delta + col);
    if (args.delta_gain != nullptr) added = added * scale * LoadVector(args.delta_gain + col);
    const uint4 sum = Pack<T>(Unpack<T>(before) + added);
    if (args.row_indices == nullptr) StorePacked(residual + col, sum);
    x[i] = args.norm_before_add ? before : sum;
  });
}

// One block per row, which stays in registers between the reduction and the scaling.
template <typename T, int kVectorsPerThread, bool kHasOptions>
__global__ void __launch_bounds__(kMaxThreads)
    AddNormKernel(const AddNormArgs args, const Fp8Rows fp8_out) {
  const int cols = args.out.cols;
  const auto for_each_vector = [cols](auto body) { ForEachVector<kVectorsPerThread>(cols, body); };

  LetNextKernelStart();
  // The weights streaming through L2 have evicted the gain since the last step.
  if (blockIdx.x == 0) for_each_vector([&](int, int col) { PrefetchToL2(args.gain + col); });
  WaitForEarlierKernels();

  const int row = args.row_indices != nullptr ? args.row_indices[blockIdx.x] : blockIdx.x;
  T* residual = Row<T>(args.residual, row);
  uint4 x[kVectorsPerThread];
  if constexpr (kHasOptions) {
    AddWithOptions<T>(args, row, x);
  } else {
    for_each_vector([&](int i, int col) {
      x[i] = LoadPacked(residual + col);
      if (args.delta.data != nullptr) {
        x[i] = Pack<T>(Unpack<T>(x[i]) + LoadVector(Row<T>(args.delta, row) + col));
      }
    });
    if (args.delta.data != nullptr && args.row_indices == nullptr) {
      for_each_vector([&](int i, int col) { StorePacked(residual + col, x[i]); });
    }
  }

  float mean = 0;
  if (args.kind == NormKind::kLayer) {
    for_each_vector([&](int i, int) { mean += Sum(Unpack<T>(x[i])); });
    mean = BlockReduce(mean, Plus{}) / cols;
  }
  float squares = 0;
  for_each_vector([&](int i, int) {
    const Floats centred = Unpack<T>(x[i]) + -mean;
    squares += Sum(centred * centred);
  });
  const float scale = rsqrtf(BlockReduce(squares, Plus{}) / cols + args.epsilon);

  for_each_vector([&](int i, int col) {
    Floats y = (Unpack<T>(x[i]) + -mean) * scale * LoadVector(args.gain + col);
    if (args.bias != nullptr) y = y + LoadVector(args.bias + col);
    x[i] = Pack<T>(y);
    if (fp8_out.codes == nullptr) StorePacked(Row<T>(args.out, blockIdx.x) + col, x[i]);
  });
  if (fp8_out.codes != nullptr) StoreFp8Row<T>(fp8_out, blockIdx.x, cols, x);
}

template <typename T, int kVectorsPerThread>
void LaunchWith(const Stream& stream, const AddNormArgs& args, const Fp8Rows& fp8_out) {
  const int threads = RoundUp(CeilDiv(args.out.cols, kVectorsPerThread * kVectorSize), kWarpSize);
  const bool has_options =
      args.delta.data != nullptr && (args.delta_gain != nullptr || args.norm_before_add);
  Launch(stream,
         has_options ? AddNormKernel<T, kVectorsPerThread, true>
                     : AddNormKernel<T, kVectorsPerThread, false>,
         {dim3(args.out.rows), threads}, args, fp8_out);
}

}  // namespace

void LaunchAddNorm(const Stream& stream, const AddNormArgs& args, const Fp8Rows& fp8_out) {
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    if (args.out.cols <= 4096) {
      LaunchWith<T, 1>(stream, args, fp8_out);
    } else {
      LaunchWith<T, kMaxRowWidth / (kMaxThreads * kVectorSize)>(stream, args, fp8_out);
    }
  });
}

}  // namespace baton::cuda
