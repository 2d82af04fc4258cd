// A block owns 16 rows of the weight, and its warps split their columns. The weight goes from
// memory straight into tensor-core operands, as the `b` of a product whose `a` is the tokens.
// A dot product does not care in which order it meets its terms, so each lane feeds the
// tensor core 16 contiguous bytes of weight and of input, and nothing passes through shared memory
// or needs repacking. An FP8 weight is widened on the way.
#include "kernels/cuda/gemm/skinny_gemm.h"

#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/small_float.cuh"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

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

// What the kernel needs of LinearArgs. Given all of that, the compiler spills registers.
struct SkinnyArgs {
  Matrix out;
  Matrix in;
  Weight weight;
  const float* bias;
  const float* row_scales;
  Activation activation;
  bool gated;
};

// The weight row behind `tile_row` of this block's 16. A gated block takes 8 gate rows and the 8
// rows that they gate, so that it can finish their outputs.
__device__ int WeightRow(const SkinnyArgs& args, int tile_row) {
  if (args.gated) return blockIdx.x * 8 + tile_row % 8 + tile_row / 8 * args.out.cols;
  return blockIdx.x * 16 + tile_row;
}

// Sums the warps' shares and writes the block's outputs.
template <typename T, int kTokens>
__device__ void Finish(const SkinnyArgs& args, const float (&shares)[kWarps][kTokens][16]) {
  for (int index = threadIdx.x; index < args.in.rows * 16; index += kWarps * kWarpSize) {
    const int token = index / 16;
    const int tile_row = index % 16;
    const int col = WeightRow(args, tile_row);
    if (col >= args.out.cols) continue;
    const auto total = [&](int row) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += shares[warp][token][row];
      if (args.row_scales != nullptr) sum *= args.row_scales[WeightRow(args, row)];
      return args.bias == nullptr ? sum : sum + args.bias[WeightRow(args, row)];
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

// Eight of the weights that one load brought.
template <typename T, typename W>
__device__ uint4 WeightVector(uint4 loaded, int index) {
  if constexpr (std::is_same_v<T, W>) {
    return loaded;
  } else {
    return index == 0 ? WidenE4M3<T>(loaded.x, loaded.y) : WidenE4M3<T>(loaded.z, loaded.w);
  }
}

// W is T, or a byte for E4M3. kTiles is the number of groups of 8 tokens.
template <typename T, typename W, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2) SkinnyGemmKernel(const SkinnyArgs args) {
  constexpr int kVectors = std::is_same_v<T, W> ? 1 : 2;  // Per load of a lane.
  constexpr int kLaneCols = kVectors * kVectorSize;
  constexpr int kLoadCols = 4 * kLaneCols;
  // As many loads in flight as the registers of two blocks per SM hold. Prefetching more, to L2,
  // only delays the small kernels in between.
  constexpr int kLoads = 8 / (kTiles * kVectors);
  constexpr int kStepCols = kWarps * kLoads * kLoadCols;
  __shared__ float shares[kWarps][kTiles * 8][16];
  const int cols = args.weight.cols;
  const int group = LaneIndex() / 4;
  const int first_col = WarpIndex() * kLoads * kLoadCols + LaneIndex() % 4 * kLaneCols;
  const W* upper_row = Row<W>(args.weight, min(WeightRow(args, group), args.weight.rows - 1));
  const W* lower_row = Row<W>(args.weight, min(WeightRow(args, group + 8), args.weight.rows - 1));

  uint4 upper[kLoads];
  uint4 lower[kLoads];
  uint4 inputs[kLoads * kVectors][2] = {};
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
    for (int i = 0; i < kLoads * kVectors * kTiles; ++i) {
      const int vector = i / kTiles;
      const int col =
          step + first_col + vector / kVectors * kLoadCols + vector % kVectors * kVectorSize;
      const int token = i % kTiles * 8 + group;
      const bool exists = col < cols && token < args.in.rows;
      inputs[vector][i % kTiles] = exists ? LoadPacked(Row<T>(args.in, token) + col) : uint4{};
    }
  };

  LetNextKernelStart();
  load_weights(0);
  if (kVectors > 1 && threadIdx.x < 2) {
    PrefetchToL2(args.row_scales + WeightRow(args, 8 * threadIdx.x));
  }
  WaitForEarlierKernels();
  load_inputs(0);

  float upper_sums[4] = {};
  float lower_sums[4] = {};
#pragma unroll 1
  for (int step = 0; step < cols; step += kStepCols) {
#pragma unroll
    for (int i = 0; i < kLoads * kVectors; ++i) {
      const auto& [x, y] = inputs[i];
      const uint4 above = WeightVector<T, W>(upper[i / kVectors], i % kVectors);
      const uint4 below = WeightVector<T, W>(lower[i / kVectors], i % kVectors);
      Mma<T>(upper_sums, {x.x, y.x, x.y, y.y}, above.x, above.y);
      Mma<T>(lower_sums, {x.x, y.x, x.y, y.y}, below.x, below.y);
      Mma<T>(upper_sums, {x.z, y.z, x.w, y.w}, above.z, above.w);
      Mma<T>(lower_sums, {x.z, y.z, x.w, y.w}, below.z, below.w);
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

void LaunchSkinnyGemm(const Stream& stream, const LinearArgs& args, const float* row_scales) {
  const LaunchShape shape = {dim3(CeilDiv(args.weight.rows, 16)), kWarps * kWarpSize, 0,
                             kSkinnyCarveout};
  WithElementType(args.in.dtype, [&]<typename T>(T) {
    const auto launch = [&]<typename W>(W) {
      Launch(stream, args.in.rows <= 8 ? SkinnyGemmKernel<T, W, 1> : SkinnyGemmKernel<T, W, 2>,
             shape,
             SkinnyArgs{args.out, args.in, args.weight, args.bias, row_scales, args.activation,
                        args.gated});
    };
    if (args.weight.dtype == DType::kFp8) {
      launch(uint8_t{});
    } else {
      launch(T{});
    }
  });
}

}  // namespace baton::cuda
