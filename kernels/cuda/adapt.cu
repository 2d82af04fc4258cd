// LoRA for many adapters at once, after Punica (Chen et al., 2023): one kernel shrinks each tile's
// inputs by its adapter's A, and a second expands the result by B.
//
// Decoding reads every adapter once and does little with it, so both kernels ask for their matrices
// before they wait for the kernel ahead. A tensor-core product only needs its two operands to order
// the inner dimension alike, which lets each lane load consecutive elements straight to registers.
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/device/vector.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/launchers.h"

namespace baton::cuda {
namespace {

// A block's threads are the elements of one [tokens][rank step] piece of the inner product.
constexpr int kThreads = kAdapterTileTokens * kAdapterRankStep;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBlocksPerSm = 4;
// Four lanes with a vector each.
constexpr int kGroupCols = 4 * kVectorSize;
// The first kernel gives a block kAdapterSplitCols of `in`, and the second these many of `out`.
constexpr int kBlockCols = 512;
constexpr int kWarpCols = kAdapterSplitCols / kWarps;
constexpr int kGroups = kWarpCols / kGroupCols;
constexpr int kOutGroups = kBlockCols / kWarps / kGroupCols;

template <typename T>
struct Site {
  const T* a = nullptr;
  const T* b = nullptr;
  int rank = 0;
};

template <typename T>
__device__ Site<T> FindSite(const AdaptArgs& args, const AdapterTile& tile) {
  if (tile.slot < 0) return {};
  const char* slot = static_cast<const char*>(args.slots) + tile.slot * args.slot_bytes;
  const AdapterSite site = reinterpret_cast<const AdapterSite*>(slot)[args.site];
  return {reinterpret_cast<const T*>(slot + site.a_offset),
          reinterpret_cast<const T*>(slot + site.b_offset), static_cast<int>(site.rank)};
}

// The scratch is [tile][split][part][rank step] pieces.
__device__ float* PieceAt(const AdaptArgs& args, int num_parts, int tile, int split, int part,
                          int step) {
  const int num_splits = CeilDiv(args.in.cols, kAdapterSplitCols);
  const int64_t index = (int64_t{tile} * num_splits + split) * num_parts + part;
  return args.scratch + (index * (args.max_rank / kAdapterRankStep) + step) * kThreads;
}

// The grid is [tile][split][part][rank step].
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ShrinkKernel(const AdaptArgs args, int num_parts) {
  LetNextKernelStart();
  const AdapterTile& tile = args.tiles.tiles[blockIdx.z];
  const Site<T> site = FindSite<T>(args, tile);
  const int num_steps = args.max_rank / kAdapterRankStep;
  const int part = blockIdx.x / num_steps;
  const int step = blockIdx.x % num_steps;
  if (step * kAdapterRankStep >= site.rank) return WaitForEarlierKernels();

  const int line = LaneIndex() / 4;  // Of A's rows and of the tokens, with the one 8 further on.
  const int quarter = LaneIndex() % 4;
  const int cols = args.in.cols;
  const int first_col =
      blockIdx.y * kAdapterSplitCols + WarpIndex() * kWarpCols + quarter * kVectorSize;
  const auto load = [&](const T* row, int group) {
    const int col = first_col + group * kGroupCols;
    return row != nullptr && col < cols ? LoadPacked(row + col) : uint4{};
  };
  const T* a_row = site.a + int64_t{part * site.rank + step * kAdapterRankStep + line} * cols;
  uint4 upper[kGroups];
  uint4 lower[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    upper[group] = load(a_row, group);
    lower[group] = load(a_row + int64_t{8} * cols, group);
  }
  const int tokens[2] = {tile.tokens[line], tile.tokens[line + 8]};
  const bool has_token = tile.tokens[threadIdx.x / kAdapterRankStep] >= 0;
  WaitForEarlierKernels();

  __shared__ float sums[kWarps][kAdapterTileTokens][kAdapterRankStep];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const T* in_row = tokens[half] < 0 ? nullptr : Row<T>(args.in, tokens[half]);
    float c[4] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint4 x = load(in_row, group);
      const uint4 u = upper[group];
      const uint4 l = lower[group];
      Mma<T>(c, {u.x, l.x, u.y, l.y}, x.x, x.y);
      Mma<T>(c, {u.z, l.z, u.w, l.w}, x.z, x.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[WarpIndex()][8 * half + 2 * quarter + i % 2][line + i / 2 * 8] = c[i];
    }
  }
  __syncthreads();
  if (!has_token) return;
  float sum = 0;
#pragma unroll
  for (const auto& piece : sums) {
    sum += piece[threadIdx.x / kAdapterRankStep][threadIdx.x % kAdapterRankStep];
  }
  PieceAt(args, num_parts, blockIdx.z, blockIdx.y, part, step)[threadIdx.x] = sum;
}

// A block's share of the output, which lies inside one part.
struct Columns {
  int part = 0;
  int first = 0;
  int count = 0;
};

__device__ Columns ColumnsOf(const AdaptArgs& args, int block) {
  Columns found;
  int part_start = 0;
#pragma unroll
  for (int part = 0; part < kMaxAdapterParts; ++part) {
    const int cols = args.part_cols[part];
    const int offset = block * kBlockCols;
    if (offset >= 0 && offset < cols) {
      found = {part, part_start + offset, min(kBlockCols, cols - offset)};
    }
    block -= CeilDiv(cols, kBlockCols);
    part_start += cols;
  }
  return found;
}

// A lane's operands for a group of columns, from `start`, and one step of the rank. Product j takes
// the group's columns 8 i + 2 j and the next, so a lane ends up with a vector.
template <typename T>
__device__ void LoadB(const Site<T>& site, const Columns& columns, int start, int step,
                      uint2 (&b)[4]) {
  const int line = LaneIndex() / 4;
  const int col = start + line / 2 * kVectorSize + line % 2;
  const T* first = site.b + int64_t{columns.first + col} * site.rank + step * kAdapterRankStep;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const auto* row = reinterpret_cast<const uint2*>(first + 2 * j * site.rank);
    b[j] = col < columns.count ? row[LaneIndex() % 4] : uint2{};
  }
}

// This thread's element of a piece, summed over the splits.
__device__ float SumSplits(const AdaptArgs& args, int num_parts, int part, int step) {
  constexpr int kAtOnce = 8;
  float sum = 0;
  for (int first = 0; first * kAdapterSplitCols < args.in.cols; first += kAtOnce) {
#pragma unroll
    for (int split = first; split < first + kAtOnce; ++split) {
      const float* piece = PieceAt(args, num_parts, blockIdx.y, split, part, step);
      sum += split * kAdapterSplitCols < args.in.cols ? piece[threadIdx.x] : 0;
    }
  }
  return sum;
}

// The grid is [tile][the blocks of each part]. At rank 16, no load after the wait needs another.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ExpandKernel(const AdaptArgs args, int num_parts) {
  LetNextKernelStart();
  const AdapterTile& tile = args.tiles.tiles[blockIdx.y];
  const Site<T> site = FindSite<T>(args, tile);
  if (site.rank == 0) return WaitForEarlierKernels();

  const Columns columns = ColumnsOf(args, blockIdx.x);
  const auto start_of = [](int group) { return (WarpIndex() * kOutGroups + group) * kGroupCols; };
  uint2 b[kOutGroups][4];
#pragma unroll
  for (int group = 0; group < kOutGroups; ++group)
    LoadB(site, columns, start_of(group), 0, b[group]);
  const int tokens[2] = {tile.tokens[LaneIndex() / 4], tile.tokens[LaneIndex() / 4 + 8]};
  const bool has_token = tile.tokens[threadIdx.x / kAdapterRankStep] >= 0;
  const auto out_at = [&](int group, int half) {
    const int col = start_of(group) + LaneIndex() % 4 * kVectorSize;
    const bool exists = tokens[half] >= 0 && col < columns.count;
    return exists ? Row<T>(args.out, tokens[half]) + columns.first + col : nullptr;
  };
  WaitForEarlierKernels();

  uint4 before[kOutGroups][2];
#pragma unroll
  for (int i = 0; i < 2 * kOutGroups; ++i) {
    const T* out = out_at(i / 2, i % 2);
    before[i / 2][i % 2] = out == nullptr ? uint4{} : LoadPacked(out);
  }
  __shared__ __align__(16) T inner[kMaxAdapterRank / kAdapterRankStep][kThreads];
  const int num_steps = site.rank / kAdapterRankStep;
  for (int step = 0; step < num_steps; ++step) {
    inner[step][threadIdx.x] = T(has_token ? SumSplits(args, num_parts, columns.part, step) : 0);
  }
  __syncthreads();

#pragma unroll
  for (int group = 0; group < kOutGroups; ++group) {
    float c[4][4] = {};
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step) {
      if (step > 0) LoadB(site, columns, start_of(group), step, b[group]);
      const auto* piece = reinterpret_cast<const uint2*>(inner[step]);
      const uint2 u = piece[LaneIndex()];
      const uint2 l = piece[LaneIndex() + kWarpSize];
#pragma unroll
      for (int j = 0; j < 4; ++j) Mma<T>(c[j], {u.x, l.x, u.y, l.y}, b[group][j].x, b[group][j].y);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Floats y = Unpack<T>(before[group][half]);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) y[i] += c[i / 2][2 * half + i % 2];
      if (T* out = out_at(group, half)) StoreVector(out, y);
    }
  }
}

}  // namespace

void LaunchAdapt(const Stream& stream, const AdaptArgs& args) {
  int num_parts = 0;
  int num_blocks = 0;
  for (const int cols : args.part_cols) {
    num_parts += cols > 0;
    num_blocks += CeilDiv(cols, kBlockCols);
  }
  const dim3 shrink_grid(num_parts * args.max_rank / kAdapterRankStep,
                         CeilDiv(args.in.cols, kAdapterSplitCols), args.tiles.count);
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    Launch(stream, ShrinkKernel<T>, {shrink_grid, kThreads}, args, num_parts);
    Launch(stream, ExpandKernel<T>, {dim3(num_blocks, args.tiles.count), kThreads}, args,
           num_parts);
  });
}

}  // namespace baton::cuda
