// A block owns 16 rows of the weight, and its warps split their columns. The weight goes from
// memory straight into tensor-core operands, as the `b` of a product whose `a` is the tokens.
// A dot product does not care in which order it meets its terms, so each lane feeds the
// tensor core 16 contiguous bytes of weight and of input, and nothing passes through shared memory
// or needs repacking.
#include "kernels/cuda/gemm/skinny_gemm.h"

#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

// The four lanes of a row load this many columns at once.
constexpr int kLoadCols = 4 * kVectorSize;
constexpr int kWarps = 8;

// Each weight is used once, so it should not displace the input from L1. This is no read-only load,
// because the assembler would move one of those to after the wait for earlier kernels.
__device__ uint4 LoadStreaming(const void* address) {
  uint4 packed;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(packed.x), "=r"(packed.y), "=r"(packed.z), "=r"(packed.w)
               : "l"(address));
  return packed;
}

// The weight row behind `tile_row` of this block's 16. A gated block takes 8 gate rows and the 8
// rows that they gate, so that it can finish their outputs.
__device__ int WeightRow(const LinearArgs& args, int tile_row) {
  if (args.gated) return blockIdx.x * 8 + tile_row % 8 + tile_row / 8 * args.out.cols;
  return blockIdx.x * 16 + tile_row;
}

// Sums the warps' shares and writes the block's outputs.
template <typename T, int kTokens>
__device__ void Finish(const LinearArgs& args, const float (&shares)[kWarps][kTokens][16]) {
  for (int index = threadIdx.x; index < args.in.rows * 16; index += kWarps * kWarpSize) {
    const int token = index / 16;
    const int tile_row = index % 16;
    const int col = WeightRow(args, tile_row);
    if (col >= args.out.cols) continue;
    const auto total = [&](int row) {
      float sum = args.bias == nullptr ? 0 : args.bias[WeightRow(args, row)];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += shares[warp][token][row];
      return sum;
    };
    float y = Activate(args.activation, total(tile_row));
    if (args.gated) y *= total(tile_row + 8);
    if (args.out.dtype == DType::kF32) {
      Row<float>(args.out, token)[col] = y;
    } else {
      Row<T>(args.out, token)[col] = static_cast<T>(y);
    }
  }
}

// kTiles is the number of groups of 8 tokens.
template <typename T, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2) SkinnyGemmKernel(const LinearArgs args) {
  // As many loads in flight as the registers of two blocks per SM hold. Prefetching more, to L2,
  // only delays the small kernels in between.
  constexpr int kLoads = 8 / kTiles;
  constexpr int kStepCols = kWarps * kLoads * kLoadCols;
  __shared__ float shares[kWarps][kTiles * 8][16];
  const int cols = args.weight.cols;
  const int group = LaneIndex() / 4;
  const int first_col = WarpIndex() * kLoads * kLoadCols + LaneIndex() % 4 * kVectorSize;
  const T* upper_row = Row<T>(args.weight, min(WeightRow(args, group), args.weight.rows - 1));
  const T* lower_row = Row<T>(args.weight, min(WeightRow(args, group + 8), args.weight.rows - 1));

  uint4 upper[kLoads];
  uint4 lower[kLoads];
  uint4 inputs[kLoads][2] = {};
  const auto load_weights = [&](int step) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int col = step + first_col + i * kLoadCols;
      upper[i] = col < cols ? LoadStreaming(upper_row + col) : uint4{};
      lower[i] = col < cols ? LoadStreaming(lower_row + col) : uint4{};
    }
  };
  const auto load_inputs = [&](int step) {
#pragma unroll
    for (int i = 0; i < kLoads * kTiles; ++i) {
      const int col = step + first_col + i / kTiles * kLoadCols;
      const int token = i % kTiles * 8 + group;
      const bool exists = col < cols && token < args.in.rows;
      inputs[i / kTiles][i % kTiles] = exists ? LoadPacked(Row<T>(args.in, token) + col) : uint4{};
    }
  };

  LetNextKernelStart();
  load_weights(0);
  WaitForEarlierKernels();
  load_inputs(0);

  float upper_sums[4] = {};
  float lower_sums[4] = {};
#pragma unroll 1
  for (int step = 0; step < cols; step += kStepCols) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const auto& [x, y] = inputs[i];
      Mma<T>(upper_sums, {x.x, y.x, x.y, y.y}, upper[i].x, upper[i].y);
      Mma<T>(lower_sums, {x.x, y.x, x.y, y.y}, lower[i].x, lower[i].y);
      Mma<T>(upper_sums, {x.z, y.z, x.w, y.w}, upper[i].z, upper[i].w);
      Mma<T>(lower_sums, {x.z, y.z, x.w, y.w}, lower[i].z, lower[i].w);
    }
    load_weights(step + kStepCols);
    load_inputs(step + kStepCols);
  }

#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    float* share = shares[WarpIndex()][group + i / 2 * 8] + LaneIndex() % 4 * 2 + i % 2;
    share[0] = upper_sums[i];
    share[8] = lower_sums[i];
  }
  __syncthreads();
  Finish<T>(args, shares);
}

}  // namespace

void LaunchSkinnyGemm(const Stream& stream, const LinearArgs& args) {
  const dim3 grid(CeilDiv(args.weight.rows, 16));
  WithElementType(args.in.dtype, [&]<typename T>(T) {
    Launch(stream, args.in.rows <= 8 ? SkinnyGemmKernel<T, 1> : SkinnyGemmKernel<T, 2>,
           {grid, kWarps * kWarpSize}, args);
  });
}

}  // namespace baton::cuda
