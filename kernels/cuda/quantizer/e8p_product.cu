// A block multiplies one band of rows, and its warps take turns at the band's tiles. The order of
// the columns within a tensor-core product is free, so a lane decodes whole codes, and reads the
// eight inputs of each as one vector.
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/quantizer/e8p_launchers.h"

namespace baton::cuda {
namespace {

constexpr int kWarps = 8;
// Also the length of each table of E8pWords.
constexpr int kThreads = kWarps * kWarpSize;
// Tiles that a warp has in flight.
constexpr int kDepth = 4;
constexpr int kMmaTokens = 8;
constexpr int kWordCols = 4 * kE8pWidth;

// The whole block calls it.
__device__ void LoadWords(E8pWords& shared, const E8pWords& global) {
  shared.patterns[threadIdx.x] = global.patterns[threadIdx.x];
  shared.signs[threadIdx.x] = global.signs[threadIdx.x];
  __syncthreads();
}

// Bits 4 to 7 of each half, put under the exponent of 64, make the float16 64 + nibble.
__device__ uint32_t DecodePair(uint32_t word) {
  uint32_t pair = 0;
  // (word & mask) | exponent, and then times 0.5 less 35.75.
  asm("lop3.b32 %0, %1, 0x00F000F0, %2, 0xEA;" : "=r"(pair) : "r"(word), "r"(0x54005400));
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x38003800), "r"(0xD078D078));
  return pair;
}

// Eight float16 weights, in order.
__device__ uint4 Decode(const E8pWords& words, uint16_t code) {
  const uint32_t word = words.Of(code);
  return {DecodePair(word << 4), DecodePair(word), DecodePair(word >> 4), DecodePair(word >> 8)};
}

// `in` has this lane's first input for each eight tokens.
template <int kSteps>
__device__ void MultiplyTile(float (&sums)[kSteps][4], const E8pWords& words, uint4 codes,
                             const __half* const (&in)[kSteps], int tile) {
  const uint32_t pairs[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const uint4 upper = Decode(words, pairs[j] & 0xFFFF);
    const uint4 lower = Decode(words, pairs[j] >> 16);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 x = LoadPacked(in[step] + tile * kE8pTileCols + j * kWordCols);
      Mma<__half>(sums[step], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
      Mma<__half>(sums[step], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
    }
  }
}

// Adds up the warps' sums in a fixed order. The whole block calls it.
template <int kSteps>
__device__ void StoreSums(const float (&sums)[kSteps][4], const Matrix& out, int first_token) {
  constexpr int kTokens = kSteps * kMmaTokens;
  __shared__ float partial[kWarps][kTokens][kE8pBandRows];
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) {
    const int token = i / 4 * kMmaTokens + LaneIndex() % 4 * 2 + i % 2;
    partial[WarpIndex()][token][LaneIndex() / 4 + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  }
  __syncthreads();
  const int row = threadIdx.x % kE8pBandRows;
  const int end = min(kTokens, out.rows - first_token);
  for (int token = threadIdx.x / kE8pBandRows; token < end; token += kThreads / kE8pBandRows) {
    float total = 0;
#pragma unroll
    for (const auto& of_warp : partial) total += of_warp[token][row];
    Row<float>(out, first_token + token)[blockIdx.x * kE8pBandRows + row] = total;
  }
}

// The grid is [bands, groups of kSteps * 8 tokens].
template <int kSteps>
__global__ void __launch_bounds__(kThreads) ProductKernel(const E8pProductArgs args) {
  LetNextKernelStart();
  const int num_tiles = args.tiles.tiles_per_band;
  const uint4* band = static_cast<const uint4*>(args.tiles.data) +
                      int64_t{blockIdx.x} * num_tiles * kWarpSize + LaneIndex();
  uint4 next[kDepth] = {};
  const auto fetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int tile = first + i * kWarps;
      if (tile < num_tiles) next[i] = __ldcs(band + tile * kWarpSize);
    }
  };
  // The shuffle tells the compiler that all lanes agree on it, and so on the branches below.
  const int warp = __shfl_sync(kAllLanes, WarpIndex(), 0);
  fetch(warp);
  __shared__ E8pWords words;
  LoadWords(words, *args.tiles.words);

  int part = 0;
#pragma unroll
  for (int i = 1; i < kMaxE8pParts; ++i) {
    if (i < args.num_parts && static_cast<int>(blockIdx.x) >= args.first_bands[i]) part = i;
  }
  const int first_token = blockIdx.y * kSteps * kMmaTokens;
  const __half* in[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    // Beyond the last token, lanes repeat it.
    const int token = min(first_token + step * kMmaTokens + LaneIndex() / 4, args.out.rows - 1);
    in[step] = static_cast<const __half*>(args.in) +
               (int64_t{part} * args.out.rows + token) * num_tiles * kE8pTileCols +
               LaneIndex() % 4 * kE8pWidth;
  }
  WaitForEarlierKernels();

  float sums[kSteps][4] = {};
  for (int first = warp; first < num_tiles; first += kDepth * kWarps) {
    uint4 codes[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) codes[i] = next[i];
    fetch(first + kDepth * kWarps);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int tile = first + i * kWarps;
      if (tile < num_tiles) MultiplyTile<kSteps>(sums, words, codes[i], in, tile);
    }
  }
  StoreSums<kSteps>(sums, args.out, first_token);
}

// One block per band. It does not let the next kernel start early, which may read `out` as weights.
__global__ void __launch_bounds__(kThreads) WidenKernel(__half* out, const E8pTiles tiles) {
  __shared__ E8pWords words;
  LoadWords(words, *tiles.words);
  WaitForEarlierKernels();
  const int64_t cols = int64_t{tiles.tiles_per_band} * kE8pTileCols;
  __half* upper =
      out + (blockIdx.x * kE8pBandRows + LaneIndex() / 4) * cols + LaneIndex() % 4 * kE8pWidth;
  const uint4* band = static_cast<const uint4*>(tiles.data) +
                      int64_t{blockIdx.x} * tiles.tiles_per_band * kWarpSize + LaneIndex();
  for (int tile = WarpIndex(); tile < tiles.tiles_per_band; tile += kWarps) {
    const uint4 codes = band[tile * kWarpSize];
    const uint32_t pairs[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      __half* to = upper + tile * kE8pTileCols + j * kWordCols;
      StorePacked(to, Decode(words, pairs[j] & 0xFFFF));
      StorePacked(to + 8 * cols, Decode(words, pairs[j] >> 16));
    }
  }
}

template <int kSteps>
void LaunchWithSteps(const Stream& stream, const E8pProductArgs& args) {
  const dim3 grid(args.tiles.num_bands, CeilDiv(args.out.rows, kSteps * kMmaTokens));
  Launch(stream, ProductKernel<kSteps>, {grid, kThreads}, args);
}

}  // namespace

void LaunchE8pProduct(const Stream& stream, const E8pProductArgs& args) {
  if (args.out.rows <= kMmaTokens) return LaunchWithSteps<1>(stream, args);
  LaunchWithSteps<4>(stream, args);
}

void LaunchE8pWiden(const Stream& stream, void* out, const E8pTiles& tiles) {
  Launch(stream, WidenKernel, {dim3(tiles.num_bands), kThreads}, static_cast<__half*>(out), tiles);
}

}  // namespace baton::cuda
