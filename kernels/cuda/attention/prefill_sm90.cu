// Causal paged attention for head size 128 on Hopper, after FlashAttention-3 (Shah et al., 2024).
//
// One persistent block per SM, of three warpgroups. A producer warp streams keys and values into
// shared memory, one TMA copy per KV block. Two consumer warpgroups own 64 rows each. They take
// turns at the tensor cores, so that one's softmax runs under the other's products; and each starts
// the scores of a step together with the output of the step before. An FP8 cache takes all four
// producer warps, which widen it on its way.
#include <algorithm>

#include "kernels/cuda/attention/fp8_tile.cuh"
#include "kernels/cuda/attention/prefill_rows.cuh"
#include "kernels/cuda/attention/work.h"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/wgmma.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/tensor_map.h"

namespace baton::cuda {
namespace {

constexpr int kHeadDim = 128;
constexpr int kKeys = 128;  // Per step.
constexpr int kStages = 2;
constexpr int kConsumerWarps = kPrefillRows / 16;
constexpr int kProducerWarps = kWarpgroupSize / kWarpSize;
constexpr int kThreads = 3 * kWarpgroupSize;

// A stage is [group of 8 keys][half of the head] swizzled atoms. In that order a KV block's tile is
// one contiguous TMA box, and the groups are evenly spaced, as the tensor cores need.
constexpr int kAtomBytes = 1024;
constexpr int kGroupBytes = 2 * kAtomBytes;
constexpr int kTileBytes = kBlockSize / 8 * kGroupBytes;
constexpr int kTilesPerStep = kKeys / kBlockSize;
constexpr int kStageBytes = kTilesPerStep * kTileBytes;

// A ring of stages. `turn` counts the steps that the block has made, over all of its tiles.
struct Ring {
  __device__ void Init(int producers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].Init(producers);
      empty[stage].Init(kConsumerWarps);
    }
  }
  __device__ void WaitUntilEmpty(uint32_t turn) {
    empty[turn % kStages].Wait((turn / kStages + 1) % 2);
  }
  __device__ void WaitUntilFull(uint32_t turn) { full[turn % kStages].Wait(turn / kStages % 2); }
  __device__ void Release(uint32_t turn) {
    if (LaneIndex() == 0) empty[turn % kStages].Arrive();
  }

  TransactionBarrier full[kStages];
  TransactionBarrier empty[kStages];
};

struct SharedMemory {
  char keys[kStages][kStageBytes];
  char values[kStages][kStageBytes];
  char queries[kConsumerWarps][16 * kHeadDim * 2];
  char outputs[kConsumerWarps][16 * kHeadDim * 2];
  Ring key_ring;
  Ring value_ring;
  alignas(16) char codes[2][kTilesPerStep][Fp8Tile<kHeadDim>::kBytes];  // FP8 keys, and values.
};

struct Job {
  PrefillTile tile;  // Its query_len is 0 once the block has no more work.
  int kv_head;
};

// Jobs are sorted by cost, so dealing them to the blocks back and forth evens out their totals.
__device__ Job JobOfRound(const AttentionArgs& args, const AttentionWork& work, int round) {
  const int index = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  const int tile = index / args.cache.num_kv_heads;
  if (tile >= work.MaxTiles(args.batch)) return {};
  return {work.tiles[tile], index % args.cache.num_kv_heads};
}

// Where a row's 16-byte chunk lies in a tile.
__device__ int ChunkOffset(int row, int chunk) {
  return row / 8 * kGroupBytes + chunk / 8 * kAtomBytes + row % 8 * 128 +
         (chunk % 8 ^ row % 8) * 16;
}

// The TMA cannot skip the unused slots of a sequence's last block, whose NaNs a zero weight would
// not cancel. So the producer warp copies that one tile of values itself.
__device__ void CopyPartialTile(char* shared, const char* tile, int num_rows) {
#pragma unroll 2
  for (int i = LaneIndex(); i < kTileBytes / 16; i += kWarpSize) {
    const int row = i / 16;
    StorePacked(shared + ChunkOffset(row, i % 16),
                row < num_rows ? LoadPacked(tile + i * 16) : uint4{});
  }
  FenceAsyncProxy();
  __syncwarp();
}

// Lane i copies the i-th KV block of each step.
__device__ void Produce(const AttentionArgs& args, const AttentionWork& work,
                        const CUtensorMap& cache_map, SharedMemory& shared) {
  const int lane = LaneIndex();
  const auto fill = [&](Ring& ring, char* stage, uint32_t turn, int kv_tile, int skipped_lane) {
    TransactionBarrier& full = ring.full[turn % kStages];
    if (lane == 0) full.ArriveAndExpect(kStageBytes - (skipped_lane >= 0 ? kTileBytes : 0));
    __syncwarp();
    if (lane < kTilesPerStep && lane != skipped_lane) {
      TmaLoad4d(SharedAddress(stage) + lane * kTileBytes, cache_map, kv_tile * (kBlockSize / 8),
                full);
    }
  };

  uint32_t turn = 0;
  for (int round = 0;; ++round) {
    const auto [tile, kv_head] = JobOfRound(args, work, round);
    if (tile.query_len == 0) return;
    const KeySteps<kKeys> steps(tile, work, args.sliding_window);
    const int partial_rows = tile.seq_len % kBlockSize;
    const int partial_key = tile.seq_len - partial_rows;

    for (int first_key = steps.begin; first_key < steps.end; first_key += kKeys, ++turn) {
      // The block past the end of the cache reads as zeros, and costs no memory traffic.
      const int key = first_key + lane * kBlockSize;
      const int block = lane < kTilesPerStep && key < steps.end
                            ? args.batch.block_tables[tile.block_table_start + key / kBlockSize]
                            : args.cache.num_blocks;
      const int num_kv_heads = args.cache.num_kv_heads;
      const int key_tile = 2 * num_kv_heads * block + kv_head;
      const int value_tile = key_tile + num_kv_heads;
      shared.key_ring.WaitUntilEmpty(turn);
      fill(shared.key_ring, shared.keys[turn % kStages], turn, key_tile, -1);

      shared.value_ring.WaitUntilEmpty(turn);
      char* values = shared.values[turn % kStages];
      int partial_lane = -1;
      if (partial_key < min(steps.end, first_key + kKeys)) {
        partial_lane = (partial_key - first_key) / kBlockSize;
        const int64_t partial_tile = __shfl_sync(kAllLanes, value_tile, partial_lane);
        CopyPartialTile(values + partial_lane * kTileBytes,
                        static_cast<const char*>(args.cache.data) + partial_tile * kTileBytes,
                        partial_rows);
      }
      fill(shared.value_ring, values, turn, value_tile, partial_lane);
    }
  }
}

// Each warp takes its share of every step's KV blocks, and stages their codes one step ahead.
template <typename T>
__device__ void ProduceFromFp8(const AttentionArgs& args, const AttentionWork& work,
                               SharedMemory& shared) {
  using Codes = Fp8Tile<kHeadDim>;
  constexpr int kTilesPerWarp = kTilesPerStep / kProducerWarps;
  const int first_tile = WarpIndex() * kTilesPerWarp;
  uint32_t turn = 0;
  for (int round = 0;; ++round) {
    const Job job = JobOfRound(args, work, round);
    if (job.tile.query_len == 0) return;
    const KeySteps<kKeys> steps(job.tile, work, args.sliding_window);
    // Lane i holds the warp's i-th block of a step.
    const auto blocks_at = [&](int first_key) {
      const int key = first_key + (first_tile + LaneIndex() % kTilesPerWarp) * kBlockSize;
      return key < steps.end
                 ? args.batch.block_tables[job.tile.block_table_start + key / kBlockSize]
                 : 0;
    };
    const auto stage_codes = [&](int is_value, int first_key, int blocks) {
#pragma unroll 1
      for (int i = 0; i < kTilesPerWarp && first_key < steps.end; ++i) {
        const int64_t offset = args.cache.KeyOffset(
            __shfl_sync(kAllLanes, blocks, i), is_value * args.cache.num_kv_heads + job.kv_head);
        Codes::Stage(shared.codes[is_value][first_tile + i], args.cache, offset,
                     steps.end - first_key - (first_tile + i) * kBlockSize);
      }
      CommitCopies();
    };

    const int first_blocks = blocks_at(steps.begin);
    stage_codes(0, steps.begin, first_blocks);
    stage_codes(1, steps.begin, first_blocks);
    for (int first_key = steps.begin; first_key < steps.end; first_key += kKeys, ++turn) {
      const int next_blocks = blocks_at(first_key + kKeys);
#pragma unroll 1
      for (int is_value = 0; is_value < 2; ++is_value) {
        Ring& ring = is_value == 1 ? shared.value_ring : shared.key_ring;
        char* stage = (is_value == 1 ? shared.values : shared.keys)[turn % kStages];
        WaitForCopies<1>();
        ring.WaitUntilEmpty(turn);
#pragma unroll 1
        for (int i = first_tile; i < first_tile + kTilesPerWarp; ++i) {
          Codes::Widen<T>(shared.codes[is_value][i], stage + i * kTileBytes,
                          [](int row, int chunk) { return ChunkOffset(row, chunk); });
        }
        FenceAsyncProxy();
        __syncwarp();
        if (LaneIndex() == 0) ring.full[turn % kStages].Arrive();
        stage_codes(is_value, first_key + kKeys, next_blocks);
      }
    }
  }
}

// The right to start products, which the two consumer warpgroups pass back and forth. Between tiles
// it is the first one's.
struct TensorCoreTurns {
  __device__ void Take() const {
    if (contended) NamedBarrierSync(1 + consumer, 2 * kWarpgroupSize);
  }
  __device__ void Pass() const {
    if (contended) NamedBarrierArrive(2 - consumer, 2 * kWarpgroupSize);
  }

  int consumer;
  bool contended;  // Whether both have rows in this tile.
};

// A warpgroup with no rows in a tile only lets its stages go by.
__device__ void SkipTile(const KeySteps<kKeys>& steps, SharedMemory& shared, uint32_t& turn) {
  for (int first_key = steps.begin; first_key < steps.end; first_key += kKeys, ++turn) {
    shared.key_ring.WaitUntilFull(turn);
    shared.key_ring.Release(turn);
    shared.value_ring.WaitUntilFull(turn);
    shared.value_ring.Release(turn);
  }
}

// One warpgroup attends to all the keys of a tile.
template <typename T>
__device__ void AttendToTile(WarpAttention<T, kHeadDim>& attention, const KeySteps<kKeys>& steps,
                             const VisibleKeys& visible, const TensorCoreTurns& turns,
                             SharedMemory& shared, uint32_t& turn) {
  float scores[kKeys / 8][4];
  uint4 weights[kKeys / 16];

  const auto operand = [](const auto& stages, uint32_t of_turn) {
    return SwizzledOperand(SharedAddress(stages[of_turn % kStages]), kAtomBytes, kGroupBytes);
  };
  const auto start_scores = [&](uint64_t keys) {
    BeginWgmmas();
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; ++k) {
      Wgmma<T, false>(scores, attention.queries[k],
                      AdvanceOperand(keys, k / 4 * kAtomBytes + k % 4 * 32), k > 0);
    }
    CommitWgmmas();
  };
  const auto start_output = [&](uint64_t values) {
    PinRegisters(attention.output);
    BeginWgmmas();
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      Wgmma<T, true>(attention.output, weights[k], AdvanceOperand(values, k * kTileBytes), true);
    }
    CommitWgmmas();
  };
  const auto softmax = [&](int first_key) {
    shared.key_ring.Release(turn);
    if (steps.NeedsMask(first_key)) visible.Mask(scores, first_key);
    const float2 shrink = attention.Softmax(scores);
    // The values are needed only later. But waiting here ends a basic block, without which the
    // assembler moves the wait for the running product above the softmax that should overlap it.
    PinRegisters(scores);
    shared.value_ring.WaitUntilFull(turn);
    return shrink;
  };
  const auto pack_weights = [&] {
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      weights[k] = attention.PackWeights(scores[2 * k], scores[2 * k + 1]);
    }
  };

  shared.key_ring.WaitUntilFull(turn);
  turns.Take();
  start_scores(operand(shared.keys, turn));
  turns.Pass();
  WaitForWgmmas<0>(scores);
  softmax(steps.begin);
  pack_weights();
  ++turn;

  for (int first_key = steps.begin + kKeys; first_key < steps.end; first_key += kKeys, ++turn) {
    const uint64_t keys = operand(shared.keys, turn);
    const uint64_t values = operand(shared.values, turn - 1);
    shared.key_ring.WaitUntilFull(turn);
    turns.Take();
    start_scores(keys);
    start_output(values);
    turns.Pass();
    WaitForWgmmas<1>(scores);
    const float2 shrink = softmax(first_key);
    WaitForWgmmas<0>(attention.output);
    shared.value_ring.Release(turn - 1);
    attention.Shrink(shrink);
    pack_weights();
  }

  start_output(operand(shared.values, turn - 1));
  WaitForWgmmas<0>(attention.output);
  shared.value_ring.Release(turn - 1);
}

template <typename T>
__device__ void Consume(const AttentionArgs& args, const AttentionWork& work,
                        SharedMemory& shared) {
  using Rows = PrefillRows<T, kHeadDim>;
  const int warp = Uniform(WarpIndex()) - kWarpgroupSize / kWarpSize;
  const int consumer = warp / 4;
  const auto copy_queries = [&](int round) {
    const Job job = JobOfRound(args, work, round);
    Rows(job.tile, work, job.kv_head, warp).CopyQueries(args.qkv, shared.queries[warp]);
    CommitCopies();
  };

  uint32_t turn = 0;
  if (consumer == 1) TensorCoreTurns{consumer, true}.Pass();
  copy_queries(0);
  for (int round = 0;; ++round) {
    const Job job = JobOfRound(args, work, round);
    WaitForCopies<0>();
    if (job.tile.query_len == 0) break;
    WarpAttention<T, kHeadDim> attention(args.scale * kLog2E);
    __syncwarp();
    attention.LoadQueries(SharedAddress(shared.queries[warp]));
    __syncwarp();
    copy_queries(round + 1);

    const Rows rows(job.tile, work, job.kv_head, warp);
    const KeySteps<kKeys> steps(job.tile, work, args.sliding_window);
    const int num_rows = job.tile.query_len * work.group_size - job.tile.first_row;
    const TensorCoreTurns turns = {consumer, num_rows > kPrefillRows / 2};
    if (consumer == 1 && !turns.contended) {
      SkipTile(steps, shared, turn);
      continue;
    }
    // Padding has no keys.
    if (steps.end > 0) {
      AttendToTile(attention, steps, rows.Visible(args.sliding_window), turns, shared, turn);
    }
    rows.WriteOutput(attention, args.out, shared.outputs[warp]);
  }
  // The last turn passed is still waiting to be taken.
  if (consumer == 0) TensorCoreTurns{consumer, true}.Take();
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    PrefillAttentionSm90Kernel(const AttentionArgs args, const AttentionWork work,
                               const __grid_constant__ CUtensorMap cache_map) {
  extern __shared__ __align__(kAtomBytes) char memory[];
  auto& shared = *reinterpret_cast<SharedMemory*>(memory);
  const bool is_fp8 = args.cache.dtype == DType::kFp8;
  if (threadIdx.x == 0) {
    shared.key_ring.Init(is_fp8 ? kProducerWarps : 1);
    shared.value_ring.Init(is_fp8 ? kProducerWarps : 1);
    FenceAsyncProxy();
  }
  __syncthreads();
  LetNextKernelStart();
  WaitForEarlierKernels();

  if (threadIdx.x < kWarpgroupSize) {
    ShrinkRegisters<40>();
    if (is_fp8) {
      ProduceFromFp8<T>(args, work, shared);
    } else if (WarpIndex() == 0) {
      Produce(args, work, cache_map, shared);
    }
  } else {
    GrowRegisters<232>();
    Consume<T>(args, work, shared);
  }
}

// The cache as [group of 8 rows][half of the head][row][64 elements], with a tile as its box.
CUtensorMap MapCache(const KvCache& cache) {
  const uint64_t num_groups = cache.num_blocks * cache.block_elements() / (8 * kHeadDim);
  return MapSwizzledTensor(cache.data, {{64, 8, 2, num_groups}}, {{kHeadDim * 2, 128, kGroupBytes}},
                           {{64, 8, 2, kBlockSize / 8}});
}

}  // namespace

void LaunchPrefillAttentionSm90(const Stream& stream, const AttentionArgs& args,
                                const AttentionWork& work) {
  const dim3 grid(std::min(stream.num_sms, args.cache.num_kv_heads * work.MaxTiles(args.batch)));
  WithElementType(args.out.dtype, [&]<typename T>(T) {
    Launch(stream, PrefillAttentionSm90Kernel<T>,
           {grid, kThreads, sizeof(SharedMemory), kLargestCarveout}, args, work,
           args.cache.dtype == DType::kFp8 ? CUtensorMap{} : MapCache(args.cache));
  });
}

}  // namespace baton::cuda
