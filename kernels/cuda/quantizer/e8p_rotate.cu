// A thread mixes eight outputs from every chunk of the input. The Walsh-Hadamard transform of a
// chunk then takes three steps in its registers, five across its warp, and the rest across warps.
#include <algorithm>

#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/quantizer/e8p_launchers.h"

namespace baton::cuda {
namespace {

constexpr int kThreads = kMaxRotationChunk / kVectorSize;
constexpr int kWarpElements = kWarpSize * kVectorSize;

__device__ void TransformInWarp(Floats& x, int chunk) {
#pragma unroll
  for (int distance = 1; distance < kVectorSize; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if ((i & distance) != 0) continue;
      const float high = x[i | distance];
      x[i | distance] = x[i] - high;
      x[i] += high;
    }
  }
  for (int lanes = 1; lanes < kWarpSize && lanes * kVectorSize < chunk; lanes *= 2) {
    const float sign = (LaneIndex() & lanes) == 0 ? 1 : -1;
#pragma unroll
    for (float& value : x.values) value = sign * value + __shfl_xor_sync(kAllLanes, value, lanes);
  }
}

// The whole block calls it.
__device__ void TransformAcrossWarps(Floats& x, int num_warps) {
  __shared__ float4 lows[kThreads];
  __shared__ float4 highs[kThreads];
  lows[threadIdx.x] = {x[0], x[1], x[2], x[3]};
  highs[threadIdx.x] = {x[4], x[5], x[6], x[7]};
  __syncthreads();
  const int own = WarpIndex() % num_warps;
  x = {};
  for (int other = 0; other < num_warps; ++other) {
    const int thread = static_cast<int>(threadIdx.x) + (other - own) * kWarpSize;
    const float4 low = lows[thread];
    const float4 high = highs[thread];
    const Floats theirs = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    x = x + theirs * (__popc(own & other) % 2 == 0 ? 1.0F : -1.0F);
  }
}

// The grid is [pieces of a vector, jobs, tokens].
template <typename In, typename Out>
__global__ void __launch_bounds__(kThreads) RotateKernel(const __grid_constant__ RotateArgs args) {
  LetNextKernelStart();
  const RotateJob& job = args.jobs[blockIdx.y];
  const int first = (blockIdx.x * kThreads + threadIdx.x) * kVectorSize;
  const int chunk = job.chunk;
  // Threads beyond the vector mix nothing, and meet only each other in the transform.
  const int num_chunks = first < job.size ? job.size / chunk : 0;
  const float* mix = job.mix + first / chunk * num_chunks;
  Floats after = {};
  if (first < job.size) {
    PrefetchToL2(job.before + first);
    PrefetchToL2(mix);
    if (job.after != nullptr) after = LoadVector(job.after + first);
  }
  WaitForEarlierKernels();

  const In* in = Row<In>(args.in, blockIdx.z) + job.in_offset + first % chunk;
  const float* before = job.before + first % chunk;
  Floats x = {};
#pragma unroll 4
  for (int from = 0; from < num_chunks; ++from) {
    x = x + LoadVector(in + from * chunk) * LoadVector(before + from * chunk) * mix[from];
  }
  __syncwarp();
  TransformInWarp(x, chunk);
  if (chunk > kWarpElements) TransformAcrossWarps(x, chunk / kWarpElements);

  if (job.after != nullptr) {
    x = x * after;
  } else {
#pragma unroll
    for (float& value : x.values) value = Clamp(value, -65504, 65504);
  }
  if (first < job.padded_size)
    StoreVector(Row<Out>(args.out, blockIdx.z) + job.out_offset + first, x);
}

}  // namespace

void LaunchRotate(const Stream& stream, const RotateArgs& args) {
  int longest = 0;
  for (int i = 0; i < args.num_jobs; ++i) longest = std::max(longest, args.jobs[i].padded_size);
  const LaunchShape shape = {dim3(CeilDiv(longest, kMaxRotationChunk), args.num_jobs, args.in.rows),
                             kThreads};
  if (args.in.dtype == DType::kF32) {
    WithElementType(args.out.dtype,
                    [&]<typename T>(T) { Launch(stream, RotateKernel<float, T>, shape, args); });
  } else {
    WithElementType(args.in.dtype,
                    [&]<typename T>(T) { Launch(stream, RotateKernel<T, __half>, shape, args); });
  }
}

}  // namespace baton::cuda
