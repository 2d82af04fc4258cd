// The product of tokens and tiles, on Ampere and later.
//
// A block takes one band and up to 32 tokens. Each step copies two tiles' worth of columns to
// shared memory, some steps ahead of the tensor cores. Each of the eight warps decodes one tile of
// those as the `a` of a product whose `b` is the tokens.
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/quantized/decode.cuh"
#include "kernels/cuda/quantized/output.cuh"

namespace baton::cuda {
namespace {

constexpr int kTokenTiles = 4;
constexpr int kTokens = 8 * kTokenTiles;
constexpr int kColWarps = 2;
constexpr int kThreads = kColWarps * kBandTiles * kWarpSize;
constexpr int kInputChunks = kColWarps * kTileCols / kVectorSize;  // Of 16 bytes, per token.
constexpr int kInputBytes = kTokens * kInputChunks * 16;
// The most that every supported GPU has.
constexpr int kSharedBytes = 99 << 10;

// Chunks are permuted by their token, so that a matrix load meets no bank twice.
__device__ int InputOffset(int token, int chunk) {
  return (token * kInputChunks + (chunk ^ token % 8)) * 16;
}

template <typename T, TileFormat kFormat>
__device__ void Multiply(const TileGemmArgs& args, const OutputTile& tile, char* shared,
                         float (&sums)[kTokenTiles][4]) {
  constexpr int kStageBytes = kInputBytes + kColWarps * kBandTiles * TileShape{kFormat}.bytes();
  constexpr int kStages = std::min(4, kSharedBytes / kStageBytes);
  static_assert(kStages >= 2);
  const Segment& segment = *tile.segment;
  const TileShape shape = segment.shape;
  const int tile_bytes = shape.bytes();
  const int num_col_tiles = segment.num_col_tiles();
  const char* band = segment.tiles + tile.first_band * segment.band_bytes();

  const auto start_copy = [&](int step) {
    const uint32_t stage = SharedAddress(shared) + step % kStages * kStageBytes;
    const int count = min(kColWarps, num_col_tiles - step * kColWarps);
    const char* tiles = band + step * kColWarps * kBandTiles * tile_bytes;
    for (int i = threadIdx.x * 16; i < count * kBandTiles * tile_bytes; i += kThreads * 16) {
      CopyAsync(stage + kInputBytes + i, tiles + i, true);
    }
    const int chunk = threadIdx.x % kInputChunks;
    const int col = (step * kInputChunks + chunk) * kVectorSize;
    // The rows of missing tokens may hold anything, since their sums are never stored.
    for (int token = threadIdx.x / kInputChunks; count > 0 && token < tile.num_tokens;
         token += kThreads / kInputChunks) {
      const bool exists = col < args.in.cols;
      CopyAsync(stage + InputOffset(token, chunk),
                Row<T>(args.in, tile.first_token + token) + (exists ? col : 0), exists);
    }
    CommitCopies();
  };

  const int col_warp = WarpIndex() / kBandTiles;
#pragma unroll 1
  for (int step = 1 - kStages; step * kColWarps < num_col_tiles; ++step) {
    WaitForCopies<kStages - 2>();
    __syncthreads();  // This stage is full, and every warp has left the one before.
    start_copy(step + kStages - 1);
    if (step < 0 || step * kColWarps + col_warp >= num_col_tiles) continue;
    const char* stage = shared + step % kStages * kStageBytes;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const HalfTile<T, kFormat> codes(stage + kInputBytes + WarpIndex() * tile_bytes, shape, half);
#pragma unroll
      for (int i = 0; i < kHalfSteps; i += 2) {
        const uint4 first = codes.Decode(i);
        const uint4 second = codes.Decode(i + 1);
        const int chunk = 2 * (col_warp * kTileSteps + half * kHalfSteps + i) + LaneIndex() / 8;
#pragma unroll
        for (int n = 0; n < kTokenTiles; ++n) {
          if (8 * n >= tile.num_tokens) break;
          const uint4 b =
              LoadMatrices(SharedAddress(stage) + InputOffset(8 * n + LaneIndex() % 8, chunk));
          Mma<T>(sums[n], first, b.x, b.y);
          Mma<T>(sums[n], second, b.z, b.w);
        }
      }
    }
  }
}

// Grid: (blocks of tokens, bands).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    TileGemmKernel(const __grid_constant__ TileGemmArgs args) {
  extern __shared__ __align__(128) char shared[];
  const OutputTile tile(args, blockIdx.y, 1, blockIdx.x, kTokens);
  const int col_warp = WarpIndex() / kBandTiles;
  LetNextKernelStart();
  const RowTerms terms(args, tile, WarpIndex() % kBandTiles, /*adds_bias=*/col_warp == 0);
  WaitForEarlierKernels();

  float sums[kTokenTiles][4] = {};
  WithFormat(tile.segment->shape.format, [&]<typename Format>(Format) {
    Multiply<T, Format::value>(args, tile, shared, sums);
  });

  auto* shares = reinterpret_cast<float*>(shared);
  const int share_size = kTokens * tile.stride;
  __syncthreads();
  terms.StoreSums(sums, tile, shares + col_warp * share_size);
  __syncthreads();
  StoreOutputs<T>(args, tile, threadIdx.x, kThreads, [&](int index) {
    return *reinterpret_cast<const float4*>(shares + index) +
           *reinterpret_cast<const float4*>(shares + share_size + index);
  });
}

}  // namespace

void LaunchTileGemm(const Stream& stream, const TileGemmArgs& args) {
  const dim3 grid(CeilDiv(args.in.rows, kTokens), args.NumRowBlocks(1));
  WithElementType(args.in.dtype, [&]<typename T>(T) {
    Launch(stream, TileGemmKernel<T>, {grid, kThreads, kSharedBytes, kLargestCarveout}, args);
  });
}

}  // namespace baton::cuda
