// A warp keeps 16 rows of one head's weight in its registers, and takes tokens 16 at a time.
//
// Nothing passes through shared memory. A sum may take its terms in any order, so a lane loads
// eight neighbouring columns of both operands and gives the tensor cores four at a time.
#include <algorithm>

#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/latent/launchers.h"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileTokens = 16;
constexpr int kWarpOutputs = HeadProductArgs::kOutMultiple;
constexpr int kStepCols = HeadProductArgs::kInMultiple;

constexpr int kSmallInSize = 128;

// As many as the registers hold.
constexpr int BlocksPerSm(int in_size) { return in_size <= kSmallInSize ? 5 : 2; }

// A lane's columns of `row`, and zeros past `cols`.
template <typename T, int kSteps>
__device__ void LoadSteps(const T* row, int cols, uint4 (&steps)[kSteps]) {
  row += LaneIndex() % 4 * kVectorSize;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    steps[step] = step * kStepCols < cols ? LoadPacked(row + step * kStepCols) : uint4{};
  }
}

// Grid: (groups of a head's outputs, heads, shares of the tokens).
template <typename T, int kMaxInSize>
__global__ void __launch_bounds__(kThreads, BlocksPerSm(kMaxInSize))
    HeadProductKernel(const HeadProductArgs args) {
  constexpr int kSteps = kMaxInSize / kStepCols;
  LetNextKernelStart();
  const int head = blockIdx.y;
  const int first_output = (blockIdx.x * kWarps + WarpIndex()) * kWarpOutputs;
  const bool has_outputs = first_output < args.out_size;
  const int group = LaneIndex() / 4;
  // The rows are dealt to the two tiles in pairs, which gives a lane four neighbouring outputs.
  uint4 weights[2][kSteps];
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) {
    const int row = head * args.out_size + first_output + group / 2 * 4 + tile * 2 + group % 2;
    LoadSteps(Row<T>(args.weight, row), has_outputs ? args.weight.cols : 0, weights[tile]);
  }
  WaitForEarlierKernels();
  if (!has_outputs) return;

  for (int first = blockIdx.z * kTileTokens; first < args.in.rows;
       first += gridDim.z * kTileTokens) {
    uint4 in[2][kSteps];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Rows past the last token repeat it, and are not stored.
      const int token = min(first + group + 8 * half, args.in.rows - 1);
      LoadSteps(Row<T>(args.in, token) + head * args.in_stride, args.weight.cols, in[half]);
    }
    __syncwarp();  // Otherwise the compiler delays loads, to save registers.
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const uint4& upper = in[0][i / 2];
      const uint4& lower = in[1][i / 2];
      const uint4& weight = weights[i % 2][i / 2];
      Mma<T>(sums[i % 2], {upper.x, lower.x, upper.y, lower.y}, weight.x, weight.y);
      Mma<T>(sums[i % 2], {upper.z, lower.z, upper.w, lower.w}, weight.z, weight.w);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first + group + 8 * half;
      if (token >= args.in.rows) continue;
      T* out =
          Row<T>(args.out, token) + head * args.out_stride + first_output + LaneIndex() % 4 * 4;
      *reinterpret_cast<uint2*>(out) = {PackPair<T>(sums[0][2 * half], sums[0][2 * half + 1]),
                                        PackPair<T>(sums[1][2 * half], sums[1][2 * half + 1])};
    }
  }
}

}  // namespace

void LaunchHeadProduct(const Stream& stream, const HeadProductArgs& args, int carveout) {
  const bool is_small = args.weight.cols <= kSmallInSize;
  const int groups = CeilDiv(args.out_size, kWarps * kWarpOutputs);
  const int num_heads = args.weight.rows / args.out_size;
  const int target_blocks = BlocksPerSm(args.weight.cols) * stream.num_sms;
  const int shares =
      std::clamp(target_blocks / (groups * num_heads), 1, CeilDiv(args.in.rows, kTileTokens));
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    Launch(stream,
           is_small ? HeadProductKernel<T, kSmallInSize>
                    : HeadProductKernel<T, HeadProductArgs::kMaxInSize>,
           {dim3(groups, num_heads, shares), kThreads, 0, carveout}, args);
  });
}

}  // namespace baton::cuda
