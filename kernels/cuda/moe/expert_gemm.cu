// The grouped product of routes and their experts, for plain weights and every format of tile.
//
// A block takes one bunch and one band of its expert. All its threads copy 128 columns of both at a
// time into a ring in shared memory. Each warp multiplies one tile, as the `a` of a product whose
// `b` is the bunch, so every sum has the same order in any bunch.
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

constexpr int kThreads = kBandTiles * kWarpSize;
constexpr int kChunkBytes = 16;
constexpr int kRowChunks = kTileCols * 2 / kChunkBytes;
// The block's threads copy a chunk each, which is 8 rows of 16-bit values.
constexpr int kPassBytes = kThreads * kChunkBytes;
static_assert(kThreads == 8 * kRowChunks);

// A lane's share of a tile, decoded.
using TileWeights = uint4[kTileSteps];

// Bunches up to this size have a kernel with fewer registers, so that an SM holds one more block.
constexpr int kMediumTiles = 4;

// A stage has a step's inputs, and then its band.
constexpr int StageBytes(int bunch_routes, TileShape shape) {
  return bunch_routes / 8 * kPassBytes + RoundUp(kBandTiles * shape.bytes(), 128);
}

// A few routes make few blocks, so each needs more in flight.
constexpr int NumStages(bool is_small, TileFormat format) {
  if (!is_small) return 3;
  return TraitsOf(format).bits() > 8 ? 4 : 7;
}

// Where a chunk of one of 8 rows lies in a pass. No two rows have it in the same banks.
__device__ int Swizzle(int row, int chunk) {
  return (row * kRowChunks + (chunk ^ row)) * kChunkBytes;
}
__device__ int CopiedRow() { return threadIdx.x / kRowChunks; }
__device__ int CopiedChunk() { return threadIdx.x % kRowChunks; }

// It reads past L1, since it may come before the wait for earlier kernels.
__device__ Bunch FindBunch(const Grouping& grouping, int index) {
  if (grouping.bunches != nullptr) {
    const int2 words = __ldcg(reinterpret_cast<const int2*>(grouping.bunches) + index);
    return {words.x, static_cast<int16_t>(words.y), static_cast<int16_t>(words.y >> 16)};
  }
  const int expert = __ldcg(grouping.experts + index) - grouping.held.first;
  const bool is_held = expert >= 0 && expert < grouping.held.count;
  return {index, static_cast<int16_t>(expert), static_cast<int16_t>(is_held)};
}

// The two classes below are one thread's view of a band, which is counted over all the experts.
// Their copies have no policy for L2: with one, ptxas 13.0 emitted an illegal instruction.
template <typename T, TileFormat kTileFormat>
class TileBand {
 public:
  static constexpr TileFormat kFormat = kTileFormat;

  __device__ TileBand(const ExpertGemmArgs& args, int band)
      : shape_{kFormat, args.shape.group_shift},
        step_bytes_(kBandTiles * shape_.bytes()),
        first_(args.weight + int64_t{band} * CeilDiv(args.in_cols, kTileCols) * step_bytes_ +
               threadIdx.x * kChunkBytes) {}

  __device__ void StartCopy(uint32_t shared, int step) const {
    constexpr int kCodeBytes = kBandTiles * TraitsOf(kFormat).code_bytes();
    const int own = threadIdx.x * kChunkBytes;
    const char* from = first_ + step * step_bytes_;
#pragma unroll
    for (int i = 0; i < kCodeBytes + kBandTiles * kMaxScaleBytes; i += kPassBytes) {
      if (i + kPassBytes <= kCodeBytes || i + own < step_bytes_) {
        CopyAsync(shared + own + i, from + i, true);
      }
    }
  }

  __device__ void Load(const char* shared, TileWeights& weights) const {
    const char* tile = shared + WarpIndex() * (step_bytes_ / kBandTiles);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const HalfTile<T, kFormat> codes(tile, shape_, half);
#pragma unroll
      for (int i = 0; i < kHalfSteps; ++i) weights[half * kHalfSteps + i] = codes.Decode(i);
    }
  }

 private:
  TileShape shape_;
  int step_bytes_;
  const char* first_;
};

// A row-major weight. If gated, it is interleaved on its way in, as tiles are at load.
template <typename T>
class PlainBand {
 public:
  static constexpr TileFormat kFormat = TileFormat::kPlain;

  __device__ PlainBand(const ExpertGemmArgs& args, int band) : cols_(args.in_cols) {
    const bool is_gated = args.activation != Activation::kNone;
    const int tile_rows = is_gated ? kTileRows / 2 : kTileRows;
    const int lower_rows = is_gated ? args.grouping.held.count * args.out_cols : kTileRows / 2;
    first_ = reinterpret_cast<const T*>(args.weight) +
             int64_t{band * kBandTiles * tile_rows + CopiedRow()} * cols_;
    lower_ = int64_t{lower_rows} * cols_;
    tile_stride_ = tile_rows * cols_;
  }

  __device__ void StartCopy(uint32_t shared, int step) const {
    // Columns past the end meet inputs of zero, so any finite weights will do.
    const T* from =
        first_ + min(step * kTileCols + CopiedChunk() * kVectorSize, cols_ - kVectorSize);
#pragma unroll
    for (int pass = 0; pass < 2 * kBandTiles; ++pass) {
      CopyAsync(shared + Swizzle(CopiedRow(), CopiedChunk()) + pass * kPassBytes,
                from + pass / 2 * tile_stride_ + pass % 2 * lower_, true);
    }
  }

  __device__ void Load(const char* shared, TileWeights& weights) const {
    const uint32_t pass =
        SharedAddress(shared) + (2 * WarpIndex() + LaneIndex() / 8 % 2) * kPassBytes;
#pragma unroll
    for (int i = 0; i < kTileSteps; ++i) {
      weights[i] = LoadMatrices(pass + Swizzle(LaneIndex() % 8, 2 * i + LaneIndex() / 16));
    }
  }

 private:
  int cols_;
  const T* first_;
  int64_t lower_;  // Elements from a tile's upper rows to its lower ones.
  int tile_stride_;
};

// One thread's view of a bunch, which has at most kTiles groups of 8 routes.
template <typename T, int kTiles>
class Inputs {
 public:
  // `rows` has the row of `in` for each of the routes.
  __device__ Inputs(const ExpertGemmArgs& args, const int* rows, int num_routes)
      : in_(static_cast<const uint4*>(args.in)),
        row_chunks_(args.in_cols / kVectorSize),
        num_routes_(num_routes) {
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      starts_[n] = rows[min(8 * n + CopiedRow(), num_routes - 1)] * row_chunks_;
    }
  }

  __device__ void StartCopy(uint32_t shared, int step) const {
    const int chunk = step * kRowChunks + CopiedChunk();
    const uint4* from = in_ + min(chunk, row_chunks_ - 1);
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      if (8 * n + CopiedRow() >= num_routes_) break;
      CopyAsync(shared + Swizzle(CopiedRow(), CopiedChunk()) + n * kPassBytes, from + starts_[n],
                chunk < row_chunks_);
    }
  }

  // Stale rows after the last route reach only sums that are never stored.
  __device__ void Multiply(uint32_t shared, const TileWeights& weights,
                           float (&sums)[kTiles][4]) const {
    constexpr int kFirstGroups = std::min(kTiles, 2);
    MultiplyGroups<kFirstGroups>(shared, weights, sums);
#pragma unroll
    for (int n = kFirstGroups; n < kTiles; ++n) {
      if (8 * n >= num_routes_) break;
      MultiplyGroups<1>(shared + n * kPassBytes, weights, sums + n);
    }
  }

 private:
  // A group's products wait for each other, so two groups side by side take little longer than one.
  template <int kGroups>
  __device__ static void MultiplyGroups(uint32_t shared, const TileWeights& weights,
                                        float (*sums)[4]) {
#pragma unroll
    for (int i = 0; i < kTileSteps; i += 2) {
      const uint32_t first = shared + Swizzle(LaneIndex() % 8, 2 * i + LaneIndex() / 8);
      uint4 b[kGroups];
#pragma unroll
      for (int n = 0; n < kGroups; ++n) b[n] = LoadMatrices(first + n * kPassBytes);
#pragma unroll
      for (int n = 0; n < kGroups; ++n) Mma<T>(sums[n], weights[i], b[n].x, b[n].y);
#pragma unroll
      for (int n = 0; n < kGroups; ++n) Mma<T>(sums[n], weights[i + 1], b[n].z, b[n].w);
    }
  }

  const uint4* in_;
  int row_chunks_;
  int num_routes_;
  int starts_[kTiles];  // In chunks.
};

struct Ring {
  int input_bytes;
  int stage_bytes;
};

template <typename T, int kTiles, typename Band>
__device__ void RunSteps(const ExpertGemmArgs& args, const Ring& ring, const Band& band,
                         const Inputs<T, kTiles>& inputs, char* shared, float (&sums)[kTiles][4]) {
  constexpr int kAhead = NumStages(kTiles == 1, Band::kFormat) - 1;
  const int num_steps = CeilDiv(args.in_cols, kTileCols);
  const uint32_t first = SharedAddress(shared);
  const bool starts_early = args.activation == Activation::kNone;
#pragma unroll 1
  for (int step = 0; starts_early && step < min(kAhead, num_steps); ++step) {
    band.StartCopy(first + step * ring.stage_bytes + ring.input_bytes, step);
  }
  WaitForEarlierKernels();

  // Until step 0, it only copies. `spare` and `stage` are offsets into the ring.
#pragma unroll 1
  for (int step = -kAhead, spare = 0; step < num_steps; ++step) {
    if (step >= 0) {
      WaitForCopies<kAhead - 1>();
      __syncthreads();  // This stage is in, and every warp has left the last one.
    }
    if (step + kAhead < num_steps) {
      if (step >= 0 || !starts_early)
        band.StartCopy(first + spare + ring.input_bytes, step + kAhead);
      inputs.StartCopy(first + spare, step + kAhead);
    }
    CommitCopies();
    spare = spare == kAhead * ring.stage_bytes ? 0 : spare + ring.stage_bytes;
    if (step < 0) continue;
    __syncwarp();
    const int stage = spare;
    TileWeights weights;
    band.Load(shared + stage + ring.input_bytes, weights);
    inputs.Multiply(first + stage, weights, sums);
  }
}

// The warp holds 8 outputs of 8 routes as Mma's sums do. This gives each four lanes one route's.
template <typename T>
__device__ uint32_t Transpose(float first, float second) {
  uint32_t pair = PackPair<T>(first, second);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <typename T, int kTiles>
__device__ void StoreOutputs(const ExpertGemmArgs& args, const int* routes, int num_routes,
                             float2 row_scales, const float (&sums)[kTiles][4]) {
  const bool is_gated = args.activation != Activation::kNone;
  const int tile = blockIdx.x * kBandTiles + WarpIndex();
  const int col = tile * (is_gated ? kTileRows / 2 : kTileRows) + LaneIndex() % 4 * 2;
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    if (8 * n >= num_routes) break;
    float2 upper = {sums[n][0] * row_scales.x, sums[n][1] * row_scales.x};
    const float2 lower = {sums[n][2] * row_scales.y, sums[n][3] * row_scales.y};
    if (is_gated) {
      upper = {Activate(args.activation, upper.x) * lower.x,
               Activate(args.activation, upper.y) * lower.y};
    }
    __syncwarp();
    const uint32_t pairs[] = {Transpose<T>(upper.x, upper.y), Transpose<T>(lower.x, lower.y)};
    const int place = 8 * n + LaneIndex() / 4;
    if (place < num_routes) {
      T* out = static_cast<T*>(args.out) + int64_t{routes[place]} * args.out_cols + col;
      *reinterpret_cast<uint32_t*>(out) = pairs[0];
      if (!is_gated) *reinterpret_cast<uint32_t*>(out + 8) = pairs[1];
    }
  }
}

// Grid: (an expert's bands, bunches).
template <typename T, int kTiles>
__global__ void __launch_bounds__(kThreads, kTiles == kMediumTiles ? 5 : 4)
    ExpertGemmKernel(const __grid_constant__ ExpertGemmArgs args, const Ring ring) {
  extern __shared__ __align__(128) char shared[];
  __shared__ int routes[8 * kTiles];
  __shared__ int rows[8 * kTiles];
  if (args.activation != Activation::kNone) WaitForEarlierKernels();
  LetNextKernelStart();
  const Bunch bunch = FindBunch(args.grouping, blockIdx.y);
  if (bunch.count == 0) return WaitForEarlierKernels();

  if (static_cast<int>(threadIdx.x) < bunch.count) {
    const int place = bunch.first + threadIdx.x;
    const int route = args.grouping.order == nullptr ? place : __ldcg(args.grouping.order + place);
    routes[threadIdx.x] = route;
    rows[threadIdx.x] = route / args.routes_per_input;
  }
  __syncthreads();
  const Inputs<T, kTiles> inputs(args, rows, bunch.count);
  const int band = bunch.expert * gridDim.x + blockIdx.x;
  float2 row_scales = {1, 1};
  float sums[kTiles][4] = {};
  if (args.row_scales == nullptr) {
    RunSteps(args, ring, PlainBand<T>(args, band), inputs, shared, sums);
  } else {
    const float* own =
        args.row_scales + band * kBandRows + WarpIndex() * kTileRows + LaneIndex() / 4;
    row_scales = {own[0], own[8]};
    WithFormat(args.shape.format, [&]<typename Format>(Format) {
      RunSteps(args, ring, TileBand<T, Format::value>(args, band), inputs, shared, sums);
    });
  }
  StoreOutputs<T>(args, routes, bunch.count, row_scales, sums);
}

}  // namespace

void LaunchExpertGemm(const Stream& stream, DType dtype, const ExpertGemmArgs& args,
                      const ExpertPlan& plan) {
  const bool is_small = plan.bunch_routes == kMinBunchRoutes;
  const Ring ring = {plan.bunch_routes / 8 * kPassBytes, StageBytes(plan.bunch_routes, args.shape)};
  const int num_stages =
      std::min(NumStages(is_small, args.shape.format), CeilDiv(args.in_cols, kTileCols));
  const int rows = args.activation == Activation::kNone ? args.out_cols : 2 * args.out_cols;
  const LaunchShape shape = {dim3(rows / kBandRows, plan.max_bunches), kThreads,
                             num_stages * ring.stage_bytes, kLargestCarveout};
  WithElementType(dtype, [&]<typename T>(T) {
    auto* kernel = ExpertGemmKernel<T, kMaxBunchRoutes / 8>;
    if (plan.bunch_routes <= 8 * kMediumTiles) kernel = ExpertGemmKernel<T, kMediumTiles>;
    Launch(stream, is_small ? ExpertGemmKernel<T, 1> : kernel, shape, args, ring);
  });
}

}  // namespace baton::cuda
