// The grouped product of routes and their experts, for plain weights and every format of tile.
//
// A block takes one bunch and one band of its expert. All its threads copy 128 columns of both at a
// time into a ring in shared memory. Each warp multiplies half of one tile, as the `a` of a product
// whose `b` is the bunch, so every sum has the same order in any bunch.
//
// The first product lets the second start only once the routes are known. The second's weights then
// stream in while the first still runs, and for one token that is all of them.
#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/mma.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/moe/launchers.h"
#include "kernels/cuda/quantized/decode.cuh"

namespace baton::cuda {
namespace {

constexpr int kThreads = 2 * kBandTiles * kWarpSize;
constexpr int kChunkBytes = 16;
constexpr int kRowChunks = kTileCols * 2 / kChunkBytes;
constexpr int kRowsPerCopy = kThreads / kRowChunks;
static_assert(kRowsPerCopy == kTileRows);

// Where a chunk of a row of 16-bit values lies. No two of eight rows have it in the same banks.
__device__ int Swizzle(int row, int chunk) {
  return (row * kRowChunks + (chunk ^ row % 8)) * kChunkBytes;
}

// Waits until the oldest of the `num_stages` - 1 groups in flight has finished.
template <int kStages = 2>
__device__ void WaitForStage(int num_stages) {
  if (num_stages == kStages) return WaitForCopies<kStages - 2>();
  if constexpr (kStages < kMaxExpertStages) WaitForStage<kStages + 1>(num_stages);
}

// These read past L1, since they may come before the wait for earlier kernels.
__device__ Bunch FindBunch(const Grouping& grouping, int index) {
  if (grouping.bunches != nullptr) {
    const int2 words = __ldcg(reinterpret_cast<const int2*>(grouping.bunches) + index);
    return {words.x, static_cast<int16_t>(words.y), static_cast<int16_t>(words.y >> 16)};
  }
  const int expert = __ldcg(grouping.experts + index) - grouping.held.first;
  const bool is_held = expert >= 0 && expert < grouping.held.count;
  return {index, static_cast<int16_t>(expert), static_cast<int16_t>(is_held)};
}

__device__ int RouteAt(const Grouping& grouping, int place) {
  return grouping.bunches == nullptr ? place : __ldcg(grouping.order + place);
}

// One thread's share of the copies of a band, which is counted over all the experts. They have no
// policy for L2: given one and a partly uniform address, ptxas 13.0 emits an illegal instruction.
class BandCopier {
 public:
  __device__ BandCopier(const ExpertGemmArgs& args, int band)
      : is_plain_(args.row_scales == nullptr), cols_(args.in_cols) {
    if (!is_plain_) {
      stride_ = kBandTiles * args.shape.bytes();
      first_ = args.weight + int64_t{band} * CeilDiv(cols_, kTileCols) * stride_;
      return;
    }
    // A plain gated weight is interleaved on its way in, as tiles are at load.
    const bool is_gated = args.activation != Activation::kNone;
    const int tile_rows = is_gated ? kTileRows / 2 : kTileRows;
    const int row = threadIdx.x / kRowChunks;
    const int weight_row = band * kBandTiles * tile_rows + row % tile_rows +
                           row / tile_rows * args.grouping.held.count * args.out_cols;
    first_ = args.weight + int64_t{weight_row} * cols_ * 2;
    stride_ = tile_rows * cols_ * 2;
  }

  __device__ void Start(uint32_t shared, int step) const {
    if (is_plain_) {
      const int chunk = threadIdx.x % kRowChunks;
      // Columns past the end meet inputs of zero, so any finite weights will do.
      const int col = min(step * kTileCols + chunk * kVectorSize, cols_ - kVectorSize);
#pragma unroll
      for (int tile = 0; tile < kBandTiles; ++tile) {
        CopyAsync(shared + Swizzle(tile * kTileRows + threadIdx.x / kRowChunks, chunk),
                  first_ + tile * stride_ + col * 2, true);
      }
      return;
    }
#pragma unroll 1
    for (int i = threadIdx.x * kChunkBytes; i < stride_; i += kThreads * kChunkBytes) {
      CopyAsync(shared + i, first_ + step * stride_ + i, true);
    }
  }

 private:
  bool is_plain_;
  int cols_;
  const char* first_;
  int stride_;  // In bytes: from tile to tile of a plain band, or else from step to step.
};

// The same for a bunch's inputs. kTiles is the most groups of 8 routes that it has.
template <typename T, int kTiles>
class InputCopier {
 public:
  __device__ InputCopier(const ExpertGemmArgs& args, Bunch bunch)
      : in_(static_cast<const T*>(args.in)), cols_(args.in_cols) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int place = i * kRowsPerCopy + threadIdx.x / kRowChunks;
      rows_[i] = place < bunch.count
                     ? RouteAt(args.grouping, bunch.first + place) / args.routes_per_input
                     : -1;
    }
  }

  __device__ void Start(uint32_t shared, int step) const {
    const int chunk = threadIdx.x % kRowChunks;
    const int col = step * kTileCols + chunk * kVectorSize;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (rows_[i] < 0) break;
      CopyAsync(shared + Swizzle(i * kRowsPerCopy + threadIdx.x / kRowChunks, chunk),
                in_ + int64_t{rows_[i]} * cols_ + min(col, cols_ - kVectorSize), col < cols_);
    }
  }

 private:
  static constexpr int kCopies = CeilDiv(8 * kTiles, kRowsPerCopy);

  const T* in_;
  int cols_;
  int rows_[kCopies];
};

// Adds this warp's part of a stage to its sums.
template <typename T, int kTiles>
__device__ void MultiplyStage(const ExpertGemmArgs& args, const char* stage, int input_bytes,
                              int num_routes, float (&sums)[kTiles][4]) {
  const int tile = WarpIndex() % kBandTiles;
  const int half = WarpIndex() / kBandTiles;
  const int first_chunk = half * kRowChunks / 2;
  uint4 weights[kHalfSteps];
  if (args.row_scales == nullptr) {
#pragma unroll
    for (int i = 0; i < kHalfSteps; ++i) {
      weights[i] = LoadMatrices(
          SharedAddress(stage) + input_bytes +
          Swizzle(tile * kTileRows + LaneIndex() % 16, first_chunk + 2 * i + LaneIndex() / 16));
    }
  } else {
    WithFormat(args.shape.format, [&]<typename Format>(Format) {
      const TileShape shape = {Format::value, args.shape.group_shift};
      const HalfTile<T, Format::value> codes(stage + input_bytes + tile * shape.bytes(), shape,
                                             half);
#pragma unroll
      for (int i = 0; i < kHalfSteps; ++i) weights[i] = codes.Decode(i);
    });
  }
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    if (8 * n >= num_routes) break;
#pragma unroll
    for (int i = 0; i < kHalfSteps; i += 2) {
      const uint4 b =
          LoadMatrices(SharedAddress(stage) +
                       Swizzle(8 * n + LaneIndex() % 8, first_chunk + 2 * i + LaneIndex() / 8));
      Mma<T>(sums[n], weights[i], b.x, b.y);
      Mma<T>(sums[n], weights[i + 1], b.z, b.w);
    }
  }
}

// `shares` is [half of the columns][route][row], and its halves are `half_size` floats apart.
template <typename T>
__device__ void StoreOutputs(const ExpertGemmArgs& args, Bunch bunch, const float* shares,
                             int half_size) {
  const bool is_gated = args.activation != Activation::kNone;
  const int vectors = (is_gated ? kBandRows / 2 : kBandRows) / kVectorSize;
  for (int index = threadIdx.x; index < bunch.count * vectors; index += kThreads) {
    const int place = index / vectors;
    const int vector = index % vectors;
    const float* first =
        shares + place * kExpertSumsStride + vector * (is_gated ? kTileRows : kVectorSize);
    Floats y = LoadVector(first) + LoadVector(first + half_size);
    if (is_gated) {
#pragma unroll
      for (float& value : y.values) value = Activate(args.activation, value);
      y = y * (LoadVector(first + 8) + LoadVector(first + 8 + half_size));
    }
    const int64_t route = RouteAt(args.grouping, bunch.first + place);
    StoreVector(static_cast<T*>(args.out) + route * args.out_cols +
                    (blockIdx.x * vectors + vector) * kVectorSize,
                y);
  }
}

// Grid: (an expert's bands, bunches).
template <typename T, int kTiles>
__global__ void __launch_bounds__(kThreads, kTiles == 1 ? 4 : 3)
    ExpertGemmKernel(const __grid_constant__ ExpertGemmArgs args, const ExpertRing ring) {
  extern __shared__ __align__(128) char shared[];
  const bool is_first_product = args.activation != Activation::kNone;
  if (is_first_product) WaitForEarlierKernels();
  LetNextKernelStart();
  const Bunch bunch = FindBunch(args.grouping, blockIdx.y);
  if (bunch.count == 0) return WaitForEarlierKernels();

  const int band = bunch.expert * gridDim.x + blockIdx.x;
  const BandCopier weights(args, band);
  const auto stage_at = [&](int stage) { return SharedAddress(shared) + stage * ring.stage_bytes; };
  const int num_steps = CeilDiv(args.in_cols, kTileCols);
  const int num_ahead = ring.num_stages - 1;
  for (int step = 0; !is_first_product && step < num_ahead; ++step) {
    weights.Start(stage_at(step) + ring.input_bytes, step);
  }
  const InputCopier<T, kTiles> inputs(args, bunch);
  const int row = WarpIndex() % kBandTiles * kTileRows + LaneIndex() / 4;
  float row_scales[2] = {1, 1};
  if (args.row_scales != nullptr) {
    row_scales[0] = args.row_scales[band * kBandRows + row];
    row_scales[1] = args.row_scales[band * kBandRows + row + 8];
  }
  WaitForEarlierKernels();
#pragma unroll 1
  for (int step = 0; step < num_ahead; ++step) {
    if (is_first_product) weights.Start(stage_at(step) + ring.input_bytes, step);
    inputs.Start(stage_at(step), step);
    CommitCopies();
  }

  float sums[kTiles][4] = {};
#pragma unroll 1
  for (int step = 0, stage = 0, spare = num_ahead; step < num_steps; ++step) {
    WaitForStage(ring.num_stages);
    __syncthreads();  // This stage is in, and every warp has left the last one.
    if (step + num_ahead < num_steps) {
      weights.Start(stage_at(spare) + ring.input_bytes, step + num_ahead);
      inputs.Start(stage_at(spare), step + num_ahead);
    }
    CommitCopies();
    __syncwarp();
    MultiplyStage<T>(args, shared + stage * ring.stage_bytes, ring.input_bytes, bunch.count, sums);
    spare = stage;
    if (++stage == ring.num_stages) stage = 0;
  }

  __syncthreads();
  auto* shares = reinterpret_cast<float*>(shared);
  const int half_size = RoundUp<int>(bunch.count, 8) * kExpertSumsStride;
  float* own =
      shares + WarpIndex() / kBandTiles * half_size + LaneIndex() % 4 * 2 * kExpertSumsStride + row;
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    if (i / 4 * 8 >= bunch.count) break;
    const int lower = i / 2 % 2;
    own[(i / 4 * 8 + i % 2) * kExpertSumsStride + 8 * lower] =
        sums[i / 4][i % 4] * row_scales[lower];
  }
  __syncthreads();
  StoreOutputs<T>(args, bunch, shares, half_size);
}

}  // namespace

void LaunchExpertGemm(const Stream& stream, DType dtype, const ExpertGemmArgs& args,
                      const ExpertPlan& plan) {
  const ExpertRing ring = PlanExpertRing(plan.bunch_routes, args.shape, args.in_cols);
  const int rows = args.activation == Activation::kNone ? args.out_cols : 2 * args.out_cols;
  const LaunchShape shape = {dim3(rows / kBandRows, plan.max_bunches), kThreads, ring.shared_bytes,
                             kLargestCarveout};
  WithElementType(dtype, [&]<typename T>(T) {
    Launch(stream,
           plan.bunch_routes == kMinBunchRoutes ? ExpertGemmKernel<T, 1>
                                                : ExpertGemmKernel<T, kMaxBunchRoutes / 8>,
           shape, args, ring);
  });
}

}  // namespace baton::cuda
