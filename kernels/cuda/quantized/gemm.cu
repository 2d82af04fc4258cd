// The product of tokens and tiles, on Ampere and later.
//
// A block takes some rows and up to 32 tokens. At each step every warp decodes one tile of those
// rows, as the `a` of a product whose `b` is the tokens. It copies its tiles to a ring of its own
// in shared memory, several steps ahead, and one more warp does the same with the tokens' columns.
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/quantized/decode.cuh"
#include "kernels/cuda/quantized/output.cuh"

namespace baton::cuda {
namespace {

// Waits until at most `num_stages` - kFull groups are unfinished.
template <int kFull>
__device__ void WaitForStages(int num_stages) {
  static_assert(kMaxWarpStages == 8);
  if (num_stages == 8) WaitForCopies<8 - kFull>();
  if (num_stages == 6) WaitForCopies<6 - kFull>();
  if (num_stages == 4) WaitForCopies<4 - kFull>();
  if (num_stages == 2) WaitForCopies<2 - kFull>();
}

// Where the block's warps meet at each step, from whichever loop they are in.
__device__ void SyncStep() { asm volatile("bar.sync 1;" ::: "memory"); }

// Shared memory is [stage][token][the step's columns], then [warp][stage][tile].
template <typename T>
__device__ void CopyInputs(const Matrix& in, const WarpGemmPlan& plan, const OutputTile& tile,
                           uint32_t shared) {
  const int step_cols = plan.col_warps * kTileCols;
  const auto start_copy = [&](int stage, int first_col) {
    for (int col = LaneIndex() * kVectorSize; first_col < in.cols && col < step_cols;
         col += kWarpSize * kVectorSize) {
      const bool exists = first_col + col < in.cols;
      const T* from = Row<T>(in, tile.first_token) + (exists ? first_col + col : 0);
      const uint32_t to = shared + stage * plan.input_bytes() + col * 2;
      for (int token = 0; token < tile.num_tokens; ++token) {
        CopyAsync(to + token * plan.token_bytes(), from + token * in.cols, exists);
      }
    }
    CommitCopies();
  };
  WaitForEarlierKernels();
  const int num_ahead = plan.num_stages - 1;
#pragma unroll 1
  for (int stage = 0; stage < num_ahead; ++stage) start_copy(stage, stage * step_cols);
#pragma unroll 1
  for (int col = 0, stage = num_ahead; col < in.cols; col += step_cols) {
    WaitForStages<2>(plan.num_stages);
    SyncStep();  // This step's columns are in, and every warp has left the last step's.
    start_copy(stage, col + num_ahead * step_cols);
    if (++stage == plan.num_stages) stage = 0;
  }
}

// One warp's tiles, on their way through its ring.
class TileRing {
 public:
  __device__ TileRing(const WarpGemmPlan& plan, const Segment& segment, int row, int col,
                      char* slots)
      : slots_(slots),
        next_(segment.tiles + segment.TileOffset(row, col) + LaneIndex() * 16),
        tile_bytes_(segment.shape.bytes()),
        step_bytes_(plan.col_warps * kBandTiles * tile_bytes_),
        num_left_(CeilDiv(segment.cols - col, plan.col_warps * kTileCols)) {}

  __device__ char* slot(int stage) const { return slots_ + stage * tile_bytes_; }

  // Starts copying the next tile, whose format has so many bytes of codes.
  template <int kCodeBytes>
  __device__ void Refill(int stage) {
    constexpr int kTurnBytes = kWarpSize * 16;
    if (num_left_-- > 0) {
      const uint32_t to = SharedAddress(slot(stage)) + LaneIndex() * 16;
#pragma unroll
      for (int i = 0; i < kCodeBytes + kMaxScaleBytes; i += kTurnBytes) {
        if (i + kTurnBytes <= kCodeBytes || i + LaneIndex() * 16 < tile_bytes_) {
          CopyAsyncWithPolicy(to + i, next_ + i, policy_);
        }
      }
      next_ += step_bytes_;
    }
    CommitCopies();
  }

 private:
  char* slots_;
  const char* next_;
  int tile_bytes_;
  int step_bytes_;
  int num_left_;
  // Tiles that only this block reads should not push anything else out of L2.
  uint64_t policy_ = CachePolicy(/*evict_first=*/gridDim.x == 1);
};

// Runs a warp's steps. kTiles is the number of groups of 8 tokens.
template <typename T, TileFormat kFormat, int kTiles>
__device__ void Multiply(const WarpGemmPlan& plan, const OutputTile& tile, int own_col,
                         TileRing ring, uint32_t shared, float (&sums)[kTiles][4]) {
  constexpr int kCodeBytes = TraitsOf(kFormat).code_bytes();
#pragma unroll 1
  for (int stage = 0; stage < plan.num_stages; ++stage) ring.Refill<kCodeBytes>(stage);

  const TileShape shape = tile.segment->shape;
  const int cols = tile.segment->cols;
  uint32_t inputs[kTiles];
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    const int token = min(8 * n + LaneIndex() % 8, tile.num_tokens - 1);
    inputs[n] = shared + token * plan.token_bytes() + own_col * 2 + LaneIndex() / 8 * 16;
  }
#pragma unroll 1
  for (int col = 0, stage = 0; col < cols; col += plan.col_warps * kTileCols) {
    WaitForStages<1>(plan.num_stages);
    SyncStep();
    if (col + own_col >= cols) break;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const HalfTile<T, kFormat> codes(ring.slot(stage), shape, half);
#pragma unroll
      for (int i = 0; i < kHalfSteps; i += 2) {
        const uint4 first = codes.Decode(i);
        const uint4 second = codes.Decode(i + 1);
        const int offset = stage * plan.input_bytes() + (half * kHalfSteps + i) * kStepCols * 2;
#pragma unroll
        for (int n = 0; n < kTiles; ++n) {
          const uint4 b = LoadMatrices(inputs[n] + offset);
          Mma<T>(sums[n], first, b.x, b.y);
          Mma<T>(sums[n], second, b.z, b.w);
        }
      }
    }
    __syncwarp();
    ring.Refill<kCodeBytes>(stage);
    if (++stage == plan.num_stages) stage = 0;
  }
}

// Grid: (blocks of tokens, blocks of rows).
template <typename T, int kTiles>
__global__ void __launch_bounds__((kMaxGemmWarps + 1) * kWarpSize)
    WarpGemmKernel(const __grid_constant__ TileGemmArgs args, const WarpGemmPlan plan) {
  extern __shared__ __align__(128) char shared[];
  LetNextKernelStart();
  const OutputTile tile(args, blockIdx.y, plan.row_warps, blockIdx.x, 8 * kTiles);
  const int warp = __shfl_sync(kAllLanes, WarpIndex(), 0);
  const int row_warp = warp % plan.row_warps;
  const int col_warp = warp / plan.row_warps;
  const bool multiplies = warp < plan.num_warps();
  const RowTerms terms(args, tile, row_warp, /*adds_bias=*/col_warp == 0);
  float sums[kTiles][4] = {};
  if (multiplies) {
    // A warp past the last row repeats it, and its sums are never stored.
    const int row = tile.first_row + min(row_warp, tile.num_row_tiles - 1) * kTileRows;
    const TileRing ring(plan, *tile.segment, row, col_warp * kTileCols,
                        shared + plan.num_stages * (plan.input_bytes() + warp * plan.tile_bytes));
    WithFormat(tile.segment->shape.format, [&]<typename Format>(Format) {
      Multiply<T, Format::value>(plan, tile, col_warp * kTileCols, ring, SharedAddress(shared),
                                 sums);
    });
  } else {
    CopyInputs<T>(args.in, plan, tile, SharedAddress(shared));
  }
  WaitForEarlierKernels();

  auto* shares = reinterpret_cast<float*>(shared);
  const int share_size = 8 * kTiles * tile.stride;
  __syncthreads();
  if (multiplies) terms.StoreSums(sums, tile, shares + col_warp * share_size);
  __syncthreads();
  StoreOutputs<T>(args, tile, threadIdx.x, blockDim.x, [&](int index) {
    float4 total = {};
#pragma unroll 4
    for (int i = 0; i < plan.col_warps; ++i) {
      total = total + *reinterpret_cast<const float4*>(shares + i * share_size + index);
    }
    return total;
  });
}

}  // namespace

void LaunchTileGemm(const Stream& stream, const TileGemmArgs& args, bool batch_invariant) {
  const WarpGemmPlan plan = PlanWarpGemm(args, stream.num_sms, batch_invariant);
  const dim3 grid(CeilDiv(args.in.rows, plan.num_tokens), args.NumRowBlocks(plan.row_warps));
  const LaunchShape shape = {grid, (plan.num_warps() + 1) * kWarpSize, plan.shared_bytes,
                             kLargestCarveout};
  WithElementType(args.in.dtype, [&]<typename T>(T) {
    Launch(stream,
           plan.num_tokens <= 8 ? WarpGemmKernel<T, 1> : WarpGemmKernel<T, kMaxWarpGemmTokens / 8>,
           shape, args, plan);
  });
}

}  // namespace baton::cuda
