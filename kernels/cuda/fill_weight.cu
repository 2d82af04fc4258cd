// The kernels behind loading a weight. Neither lets the next kernel start early, because kernels
// read weights before they wait.
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/sampling_noise.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = 256;

__device__ int64_t FirstElement() {
  return (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kVectorSize;
}

template <typename T, typename Source>
__global__ void ConvertKernel(T* out, const Source* source, int64_t count) {
  WaitForEarlierKernels();
  const int64_t first = FirstElement();
  if (first < count) StoreVector(out + first, LoadVector(source + first));
}

// The sum of four uniform numbers is close enough to normal for weights that only take time.
template <typename T>
__global__ void FillRandomKernel(T* out, int64_t count, uint64_t key, float stddev) {
  WaitForEarlierKernels();
  const int64_t first = FirstElement();
  if (first >= count) return;
  Floats x;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const uint64_t bits = SplitMix(key, first + i);
    const auto sum = static_cast<uint32_t>((bits & 0xFFFF) + ((bits >> 16) & 0xFFFF) +
                                           ((bits >> 32) & 0xFFFF) + (bits >> 48));
    x[i] = (sum / 65535.0F - 2.0F) * sqrtf(3.0F) * stddev;
  }
  StoreVector(out + first, x);
}

int64_t CountOf(const Matrix& matrix) { return int64_t{matrix.rows} * matrix.cols; }

LaunchShape ShapeFor(const Matrix& matrix) {
  return {dim3(CeilDiv<int64_t>(CountOf(matrix), kThreads * kVectorSize)), kThreads};
}

}  // namespace

void LaunchConvert(const Stream& stream, const Matrix& out, const void* source,
                   DType source_dtype) {
  WithElementType(out.dtype, [&]<typename T>(T) {
    const auto launch = [&]<typename Source>(Source) {
      Launch(stream, ConvertKernel<T, Source>, ShapeFor(out), static_cast<T*>(out.data),
             static_cast<const Source*>(source), CountOf(out));
    };
    if (source_dtype == DType::kF32) {
      launch(float{});
    } else {
      WithElementType(source_dtype, launch);
    }
  });
}

void LaunchFillRandom(const Stream& stream, const Matrix& out, uint64_t seed, float stddev) {
  WithElementType(out.dtype, [&]<typename T>(T) {
    Launch(stream, FillRandomKernel<T>, ShapeFor(out), static_cast<T*>(out.data), CountOf(out),
           SplitMix(seed, 0), stddev);
  });
}

}  // namespace baton::cuda
