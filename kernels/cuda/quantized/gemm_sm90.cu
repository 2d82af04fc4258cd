// The product of tokens and tiles, on Hopper.
//
// A block takes two bands, one per warpgroup, and up to 128 tokens. One more warp has the copy
// engine fill a ring in shared memory, a tile's worth of columns at a time. The tiles of the first
// turn are on their way while earlier kernels still run, and for a few tokens that is most of a
// small weight. Warpgroups decode half a tile into registers while the tensor cores multiply the
// half before it by the tokens.
//
// The blocks of a cluster split the columns, and read each other's sums from shared memory.
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/wgmma.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/quantized/decode.cuh"
#include "kernels/cuda/quantized/gemm_plan.h"
#include "kernels/cuda/quantized/output.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/formats/quantized_matrix.h"

namespace baton::cuda {
namespace {

// The tokens of a stage are two boxes of 64 columns, each made of swizzled atoms of 8 tokens.
constexpr int kAtomBytes = 1024;
constexpr int kBoxCols = 64;
constexpr int kThreads = kBlockBands * kWarpgroupSize + kWarpSize;

struct RingBarriers {
  // For the whole block, which must then synchronise.
  __device__ void Init(int consumer_warps) {
    if (threadIdx.x >= kMaxRingStages) return;
    full[threadIdx.x].Init(1);
    empty[threadIdx.x].Init(consumer_warps);
    FenceAsyncProxy();
  }

  TransactionBarrier full[kMaxRingStages];
  TransactionBarrier empty[kMaxRingStages];
};

// A place in the ring, and the parity of the turn.
struct Cursor {
  __device__ void Advance(int num_stages) {
    if (++stage == num_stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  int stage = 0;
  uint32_t parity = 0;
};

// Shared memory is every stage's tokens, then every stage's tiles, then the barriers.
template <int kTokens>
struct Ring {
  static constexpr int kBoxBytes = kTokens * kBoxCols * 2;
  static constexpr int kInputBytes = 2 * kBoxBytes;

  __device__ Ring(char* memory, const WarpgroupGemmPlan& plan, const OutputTile& tile)
      : memory(memory),
        barriers(*reinterpret_cast<RingBarriers*>(memory + plan.ring_bytes)),
        band_bytes(kBandTiles * tile.segment->shape.bytes()),
        tile_bytes(tile.num_bands() * band_bytes),
        num_stages(min(kMaxRingStages, plan.ring_bytes / (kInputBytes + tile_bytes))) {}

  __device__ char* inputs(int stage) const { return memory + stage * kInputBytes; }
  __device__ char* tiles(int stage) const { return inputs(num_stages) + stage * tile_bytes; }

  char* memory;
  RingBarriers& barriers;
  int band_bytes;  // Of one stage.
  int tile_bytes;  // Of one stage.
  int num_stages;
};

// Run by one thread, which a copy holds up for some 60 ns; so copies are few and large.
template <int kTokens>
__device__ void Produce(const OutputTile& tile, const Ring<kTokens>& ring,
                        const CUtensorMap& input_map, Range col_tiles) {
  const int64_t band_stride = tile.segment->band_bytes();
  const char* first = tile.segment->tiles + tile.segment->TileOffset(tile.first_row, 0);
  // Tiles that only this block reads should not push anything else out of L2.
  const uint64_t policy = CachePolicy(/*evict_first=*/gridDim.y == 1);
  const auto copy_tiles = [&](int stage, int col_tile) {
    TransactionBarrier& full = ring.barriers.full[stage];
    full.ArriveAndExpect(ring.kInputBytes + ring.tile_bytes);
#pragma unroll 1
    for (int band = 0; band < tile.num_bands(); ++band) {
      BulkLoad(SharedAddress(ring.tiles(stage)) + band * ring.band_bytes,
               first + band * band_stride + col_tile * ring.band_bytes, ring.band_bytes, full,
               policy);
    }
  };
  const auto copy_inputs = [&](int stage, int col_tile) {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      TmaLoad2d(SharedAddress(ring.inputs(stage)) + box * ring.kBoxBytes, input_map,
                col_tile * kTileCols + box * kBoxCols, tile.first_token, ring.barriers.full[stage]);
    }
  };

  const int first_turn = min(ring.num_stages, col_tiles.count);
#pragma unroll 1
  for (int stage = 0; stage < first_turn; ++stage) copy_tiles(stage, col_tiles.first + stage);
  PrefetchTensorMap(input_map);
  WaitForEarlierKernels();
#pragma unroll 1
  for (int stage = 0; stage < first_turn; ++stage) copy_inputs(stage, col_tiles.first + stage);

  Cursor cursor;
#pragma unroll 1
  for (int col_tile = col_tiles.first + first_turn; col_tile < col_tiles.end(); ++col_tile) {
    ring.barriers.empty[cursor.stage].Wait(cursor.parity);
    copy_tiles(cursor.stage, col_tile);
    copy_inputs(cursor.stage, col_tile);
    cursor.Advance(ring.num_stages);
  }
}

// Run by each warpgroup that has a band. `strip` is the warp's tile of a stage.
template <typename T, TileFormat kFormat, int kTokens>
__device__ void Consume(const Ring<kTokens>& ring, TileShape shape, int strip, int num_steps,
                        float (&sums)[kTokens / 8][4]) {
  const int tile_offset = strip * (ring.band_bytes / kBandTiles);
  const uint64_t first_inputs = SwizzledOperand(SharedAddress(ring.inputs(0)), 0, kAtomBytes);
  Cursor cursor;
  int last_stage = -1;
#pragma unroll 1
  for (int step = 0; step < num_steps; ++step) {
    const uint64_t inputs = AdvanceOperand(first_inputs, cursor.stage * ring.kInputBytes);
    ring.barriers.full[cursor.stage].Wait(cursor.parity);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const HalfTile<T, kFormat> codes(ring.tiles(cursor.stage) + tile_offset, shape, half);
      uint4 weights[kHalfSteps];
#pragma unroll
      for (int i = 0; i < kHalfSteps; ++i) weights[i] = codes.Decode(i);
      PinRegisters(weights);
      BeginWgmmas();
#pragma unroll
      for (int i = 0; i < kHalfSteps; ++i) {
        Wgmma<T, false>(sums, weights[i],
                        AdvanceOperand(inputs, half * ring.kBoxBytes + i * kStepCols * 2), true);
      }
      CommitWgmmas();
      WaitForWgmmas<1>();
      // The products that read the stage before have now ended.
      if (half == 0 && last_stage >= 0 && LaneIndex() == 0) {
        ring.barriers.empty[last_stage].Arrive();
      }
    }
    last_stage = cursor.stage;
    cursor.Advance(ring.num_stages);
  }
  WaitForWgmmas<0>(sums);
}

// Grid: (plan.num_splits, blocks of tokens, blocks of rows), with the first as the cluster. With
// few tokens, the registers must also hold a block of the next kernel.
template <typename T, int kTokens>
__global__ void __launch_bounds__(kThreads, kTokens == kMinBlockTokens
                                                ? 3
                                                : (kTokens == kMaxBlockTokens ? 1 : 2))
    TileGemmSm90Kernel(const __grid_constant__ TileGemmArgs args, const WarpgroupGemmPlan plan,
                       const __grid_constant__ CUtensorMap input_map) {
  extern __shared__ __align__(kAtomBytes) char memory[];
  LetNextKernelStart();
  const OutputTile tile(args, blockIdx.z, kBlockRowTiles, blockIdx.y, kTokens);
  const Ring<kTokens> ring(memory, plan, tile);
  ring.barriers.Init(tile.num_bands() * kBandTiles);
  __syncthreads();

  const int num_col_tiles = tile.segment->num_col_tiles();
  const int first_col_tile = num_col_tiles * blockIdx.x / plan.num_splits;
  const int num_steps = num_col_tiles * (blockIdx.x + 1) / plan.num_splits - first_col_tile;
  const int strip = Uniform(WarpIndex());
  const bool is_consumer = strip < tile.num_bands() * kBandTiles;
  const RowTerms terms(args, tile, strip, /*adds_bias=*/blockIdx.x == 0);
  float sums[kTokens / 8][4] = {};
  if (is_consumer) {
    const TileShape shape = tile.segment->shape;
    WithFormat(shape.format, [&]<typename Format>(Format) {
      Consume<T, Format::value>(ring, shape, strip, num_steps, sums);
    });
  } else if (threadIdx.x == kBlockBands * kWarpgroupSize) {
    Produce(tile, ring, input_map, {first_col_tile, num_steps});
  }
  __syncwarp();
  WaitForEarlierKernels();

  __syncthreads();
  if (is_consumer) terms.StoreSums(sums, tile, reinterpret_cast<float*>(memory));
  if (plan.num_splits == 1) {
    __syncthreads();
  } else {
    SyncCluster();
  }
  StoreOutputs<T>(args, tile, blockIdx.x * blockDim.x + threadIdx.x, plan.num_splits * blockDim.x,
                  [&](int index) {
                    const char* own = memory + index * sizeof(float);
                    if (plan.num_splits == 1) return *reinterpret_cast<const float4*>(own);
                    float4 total = {};
#pragma unroll 4
                    for (int split = 0; split < plan.num_splits; ++split) {
                      total = total + LoadFromCluster(SharedAddress(own), split);
                    }
                    return total;
                  });
  // A block's shared memory must outlast the others' reads.
  if (plan.num_splits > 1) SyncCluster</*kOrdersMemory=*/false>();
}

template <typename T, int kTokens>
void LaunchWith(const Stream& stream, const TileGemmArgs& args, const WarpgroupGemmPlan& plan) {
  if constexpr (kTokens < kMaxBlockTokens) {
    if (plan.tokens_per_block > kTokens) return LaunchWith<T, 2 * kTokens>(stream, args, plan);
  }
  const uint64_t cols = args.in.cols;
  const CUtensorMap input_map =
      MapSwizzledTensor(args.in.data, {{cols, static_cast<uint64_t>(args.in.rows)}},
                        {{cols * sizeof(T)}}, {{kBoxCols, kTokens}});
  const LaunchShape shape = {
      .grid =
          dim3(plan.num_splits, CeilDiv(args.in.rows, kTokens), args.NumRowBlocks(kBlockRowTiles)),
      .threads = kThreads,
      .shared_bytes = plan.ring_bytes + static_cast<int>(sizeof(RingBarriers)),
      .carveout = kLargestCarveout,
      .cluster_size = plan.num_splits};
  Launch(stream, TileGemmSm90Kernel<T, kTokens>, shape, args, plan, input_map);
}

}  // namespace

void LaunchTileGemmSm90(const Stream& stream, const TileGemmArgs& args, bool batch_invariant) {
  const WarpgroupGemmPlan plan = PlanWarpgroupGemm(args, stream.num_sms, batch_invariant);
  WithElementType(args.in.dtype,
                  [&]<typename T>(T) { LaunchWith<T, kMinBlockTokens>(stream, args, plan); });
}

}  // namespace baton::cuda
