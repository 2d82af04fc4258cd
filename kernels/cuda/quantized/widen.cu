// Kernels that turn tiles back into rows, and the one that orders inputs as a segment's columns.
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/quantized/decode.cuh"
#include "kernels/cuda/quantized/launchers.h"

namespace baton::cuda {
namespace {

constexpr int kWarps = kBandTiles;
constexpr int kThreads = kWarps * kWarpSize;

// The padding spreads a warp's stores over all banks.
template <typename T>
using WideTile = T[kTileRows][kTileCols + kVectorSize];

// A warp decodes the tile that holds `row` and `col`.
template <typename T>
__device__ void WidenTile(const Segment& segment, int row, int col, WideTile<T>& wide) {
  const char* tile = segment.tiles + segment.TileOffset(row, col);
  const int upper_row = LaneIndex() / 4;
  const float* scales = segment.row_scales + row / kTileRows * kTileRows + upper_row;
  const float row_scales[] = {scales[0], scales[8]};
  __syncwarp();
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    uint4 weights[kHalfSteps];
    WithFormat(segment.shape.format, [&]<typename Format>(Format) {
      const HalfTile<T, Format::value> codes(tile, segment.shape, half);
#pragma unroll
      for (int step = 0; step < kHalfSteps; ++step) weights[step] = codes.Decode(step);
    });
#pragma unroll
    for (int i = 0; i < 4 * kHalfSteps; ++i) {
      const uint4& step = weights[i / 4];
      const uint32_t pairs[] = {step.x, step.y, step.z, step.w};
      const float2 values = UnpackPair<T>(pairs[i % 4]);
      T* to = &wide[upper_row + i % 2 * 8][half * kTileCols / 2 + i / 2 * 8 + LaneIndex() % 4 * 2];
      *reinterpret_cast<uint32_t*>(to) =
          PackPair<T>(values.x * row_scales[i % 2], values.y * row_scales[i % 2]);
    }
  }
  __syncwarp();
}

// Grid: (tiles of columns, bands).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    WidenKernel(const Matrix out, const Segment segment, int first_band) {
  __shared__ __align__(16) WideTile<T> tiles[kWarps];
  WideTile<T>& wide = tiles[WarpIndex()];
  const int first_row = blockIdx.y * kBandRows + WarpIndex() * kTileRows;
  const int first_col = blockIdx.x * kTileCols;
  WidenTile<T>(segment, first_band * kBandRows + first_row, first_col, wide);
  // The next kernel is not let in early, since it takes what this one writes for weights.
  WaitForEarlierKernels();
  const int col = LaneIndex() % 16 * kVectorSize;
#pragma unroll
  for (int row = LaneIndex() / 16; row < kTileRows; row += 2) {
    if (first_row + row >= out.rows || first_col + col >= out.cols) break;
    StorePacked(Row<T>(out, first_row + row) + first_col + col, LoadPacked(&wide[row][col]));
  }
}

// Grid: (rows of the output, tiles of columns by fours).
template <typename T>
__global__ void __launch_bounds__(kThreads) AddEntriesKernel(const AddEntriesArgs args) {
  __shared__ __align__(16) WideTile<T> tiles[kWarps];
  LetNextKernelStart();
  WaitForEarlierKernels();
  const Segment& segment = args.segment;
  const int id = args.ids[args.indices == nullptr ? blockIdx.x : args.indices[blockIdx.x]];
  const int row = id - args.first_id - segment.first_row;
  const int first_col = (blockIdx.y * kWarps + WarpIndex()) * kTileCols;
  if (row < 0 || row >= segment.rows || first_col >= segment.cols) return;
  WideTile<T>& wide = tiles[WarpIndex()];
  WidenTile<T>(segment, row, first_col, wide);
  T* out = Row<T>(args.out, blockIdx.x);
  for (int i = LaneIndex(); i < min(kTileCols, segment.cols - first_col); i += kWarpSize) {
    const int col =
        segment.input_columns == nullptr ? first_col + i : segment.input_columns[first_col + i];
    if (col >= 0) out[col] = __hadd(out[col], wide[row % kTileRows][i]);
  }
}

// Grid: (tokens, pairs of columns by kThreads).
__global__ void __launch_bounds__(kThreads)
    GatherColumnsKernel(const Matrix out, const Matrix in, const int32_t* columns) {
  LetNextKernelStart();
  const int pair = blockIdx.y * kThreads + threadIdx.x;
  const bool exists = 2 * pair < out.cols;
  const int2 from = exists ? reinterpret_cast<const int2*>(columns)[pair] : int2{};
  WaitForEarlierKernels();
  if (!exists) return;
  const uint16_t* row = Row<uint16_t>(in, blockIdx.x);
  const auto load = [row](int col) -> uint32_t { return col < 0 ? 0 : row[col]; };
  reinterpret_cast<uint32_t*>(Row<uint16_t>(out, blockIdx.x))[pair] = load(from.x) | load(from.y)
                                                                                         << 16;
}

}  // namespace

void LaunchWiden(const Stream& stream, const Matrix& out, const Segment& segment, int first_band) {
  const dim3 grid(segment.num_col_tiles(), CeilDiv(out.rows, kBandRows));
  WithElementType(out.dtype, [&]<typename T>(T) {
    Launch(stream, WidenKernel<T>, {grid, kThreads, 0, kLargestCarveout}, out, segment, first_band);
  });
}

void LaunchAddEntries(const Stream& stream, const AddEntriesArgs& args) {
  const dim3 grid(args.out.rows, CeilDiv(args.segment.num_col_tiles(), kWarps));
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    Launch(stream, AddEntriesKernel<T>, {grid, kThreads}, args);
  });
}

void LaunchGatherColumns(const Stream& stream, const Matrix& out, const Matrix& in,
                         const int32_t* columns) {
  const dim3 grid(out.rows, CeilDiv(out.cols, 2 * kThreads));
  Launch(stream, GatherColumnsKernel, {grid, kThreads}, out, in, columns);
}

}  // namespace baton::cuda
