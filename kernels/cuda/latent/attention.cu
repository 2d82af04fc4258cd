// Attention of absorbed queries over a latent cache, for decoding and prompts, on Ampere and later.
//
// A row is one head of one token, and all rows of a sequence see the same entries. So a block
// brings each entry into shared memory once, where it is both key and value for all of its rows.
// 16 rows of queries and outputs outgrow a warp's registers, so a team of warps shares them. Each
// member multiplies a slice of the queries' columns; they add up their scores through shared
// memory; and each then sums a slice of the latents' columns.
#include "kernels/cuda/attention/warp_attention.cuh"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/sm90.cuh"
#include "kernels/cuda/latent/launchers.h"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

// What a block may have on every supported GPU. An H100's SM holds two.
constexpr int kMaxSharedBytes = 99 * 1024;

template <int kBlockRows, bool kFp8>
struct Shape {
  static constexpr int kRows = kBlockRows;
  static constexpr bool kIsFp8 = kFp8;
  static constexpr int kTeamWarps = kRows == kNarrowRows ? 4 : 2;
  static constexpr int kWarps = kRows / 16 * kTeamWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kQueryCols = kEntryDim / kTeamWarps;
  static constexpr int kOutputCols = kLatentDim / kTeamWarps;
  // Per step. Small stages keep most of shared memory in flight.
  static constexpr int kKeys = kRows == kNarrowRows && !kIsFp8 ? 16 : 32;

  static constexpr int kElementBytes = kIsFp8 ? 1 : 2;
  static constexpr int kEntryBytes = kEntryDim * kElementBytes;
  // An odd number of 16-byte chunks, so the same chunk of 8 entries falls in 8 different banks.
  static constexpr int kEntryStride = kEntryBytes + 16;
  static constexpr int kStageBytes = kKeys * kEntryStride;
  static constexpr int kScoreBytes = kWarps * 16 * kKeys * sizeof(float);
  static constexpr int kStages = (kMaxSharedBytes - kScoreBytes) / kStageBytes;
  static constexpr int kSharedBytes = kScoreBytes + kStages * kStageBytes;
  static_assert(kStages >= 2);

  // A lane has two pairs of every 16 columns of queries and outputs. FP8 entries are loaded as if
  // two values were one element, which makes those pairs neighbours.
  static constexpr int kPairStride = kIsFp8 ? 4 : 2;  // By lane % 4.
  static constexpr int kSecondPair = kIsFp8 ? 2 : 8;
};

// What one block does.
struct Task {
  int64_t first_row = 0;  // Of `absorbed`, seen as [token * head][kEntryDim].
  int num_rows = 0;
  int row_in_seq = 0;    // The first row's index among those of its sequence,
  int seq_position = 0;  // and the position of that sequence's first token.
  int begin = 0;         // The keys. It is a multiple of the step.
  int end = 0;
  int block_table_start = 0;
  int first_partial_row = -1;  // Where the results go, if they are of a part of the keys.
};

template <typename S>
__device__ Task DecodeTask(const AbsorbedAttentionArgs& args) {
  const AttentionWork& work = args.work;
  const DecodeSplit split = work.splits[blockIdx.x / work.blocks_per_split];
  if (split.count == 0) return {};
  const int head = blockIdx.x % work.blocks_per_split * S::kRows;
  if (split.index == 0 && head == 0 && threadIdx.x == 0) {
    args.split_results[split.seq] = {split.first_partial, split.count};
  }
  const int share = RoundUp(CeilDiv(split.seq_len, split.count), S::kKeys);
  const int partial_row = (split.first_partial + split.index) * work.group_size + head;
  return {.first_row = int64_t{split.seq} * work.group_size + head,
          .num_rows = min(S::kRows, work.group_size - head),
          .row_in_seq = head,
          .seq_position = split.seq_len - 1,
          .begin = split.index * share,
          .end = min(split.seq_len, (split.index + 1) * share),
          .block_table_start = split.block_table_start,
          .first_partial_row = split.count == 1 ? -1 : partial_row};
}

template <typename S>
__device__ Task PrefillTask(const AttentionWork& work) {
  constexpr int kBlocksPerTile = kPrefillRows / S::kRows;
  const PrefillTile tile = work.tiles[blockIdx.x / kBlocksPerTile];
  const int row = tile.first_row + blockIdx.x % kBlocksPerTile * S::kRows;
  const int num_rows = min(S::kRows, tile.query_len * work.group_size - row);
  if (num_rows <= 0) return {};
  const int seq_position = tile.seq_len - tile.query_len;
  return {.first_row = int64_t{tile.first_token} * work.group_size + row,
          .num_rows = num_rows,
          .row_in_seq = row,
          .seq_position = seq_position,
          .end = seq_position + work.TokenOfRow(row + num_rows - 1) + 1,
          .block_table_start = tile.block_table_start};
}

// Copies a task's entries into the stages, a step at a time. A thread has a share of one entry.
template <typename S>
class EntryCopier {
 public:
  __device__ EntryCopier(const AbsorbedAttentionArgs& args, const Task& task)
      : args_(args), task_(task), key_(task.begin + threadIdx.x / kLanes), block_(FindBlock()) {}

  // Entries from the task's end on become zero: their slots may hold NaN, which a zero weight would
  // not cancel.
  __device__ void StartNext(uint32_t stage) {
    const int entry = threadIdx.x / kLanes;
    const int first_byte = threadIdx.x % kLanes * 16;
    if (key_ - entry < task_.end) {
      const int64_t slot = int64_t{block_} * kBlockSize + entry % kBlockSize;
      const char* from =
          static_cast<const char*>(args_.cache.data) + slot * S::kEntryBytes + first_byte;
      const uint32_t to = stage + entry * S::kEntryStride + first_byte;
#pragma unroll
      for (int run = 0; run < S::kEntryBytes; run += kLanes * 16) {
        if (run + first_byte >= S::kEntryBytes) continue;
        if (kReadsOnce && key_ < task_.end) {
          CopyAsyncWithPolicy(to + run, from + run, CachePolicy(/*evict_first=*/true));
        } else {
          CopyAsync(to + run, from + run, key_ < task_.end);
        }
      }
    }
    CommitCopies();
    // Looked up a step early, so that a copy never waits for its address.
    key_ += S::kKeys;
    block_ = FindBlock();
  }

 private:
  static constexpr int kLanes = S::kThreads / S::kKeys;
  // Narrow blocks only decode, so their entries stream past and should be the first to leave L2.
  static constexpr bool kReadsOnce = S::kRows == kNarrowRows;

  __device__ int FindBlock() const {
    if (key_ >= task_.end) return 0;
    return args_.batch.block_tables[task_.block_table_start + key_ / kBlockSize];
  }

  const AbsorbedAttentionArgs& args_;
  const Task& task_;
  int key_;
  int block_;
};

// One warp's slices of its team's 16 rows. Matrices are laid out as in warp_attention.cuh.
template <typename T, typename S>
class TeamMember {
 public:
  static constexpr int kTiles = S::kKeys / 8;
  using Scores = float[kTiles][4];

  __device__ TeamMember(const AbsorbedAttentionArgs& args, const Task& task)
      : args_(args), task_(task), attention_(args.scale * kLog2E) {
    const auto load = [&](int half, int col) -> uint32_t {
      if (RowOf(half) >= task.num_rows) return 0;
      return *reinterpret_cast<const uint32_t*>(Absorbed(half) + Member() * S::kQueryCols + col);
    };
#pragma unroll
    for (int k = 0; k < S::kQueryCols / 16; ++k) {
      queries_[k] = {load(0, 16 * k), load(1, 16 * k), load(0, 16 * k + S::kSecondPair),
                     load(1, 16 * k + S::kSecondPair)};
    }
  }

  __device__ bool HasRows() const { return 16 * Team() < task_.num_rows; }

  // The whole team calls it, and `exchange` is free.
  __device__ void Attend(uint32_t stage, int first_key, float4* exchange) {
    Scores scores = {};
    Score(stage + Member() * S::kQueryCols * S::kElementBytes, scores);
    SumOverTeam(scores, exchange + Team() * S::kTeamWarps * kTiles * kWarpSize + LaneIndex());
    if (first_key + S::kKeys > PositionOf(0) + 1) {
      VisibleKeys::At(PositionOf(RowOf(0)), PositionOf(RowOf(1)), 0).Mask(scores, first_key);
    }
    attention_.Shrink(attention_.Softmax(scores));
    AddLatents(stage + Member() * S::kOutputCols * S::kElementBytes, scores);
  }

  __device__ void WriteOutput() {
    const float2 weights = attention_.Normalize();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (RowOf(half) >= task_.num_rows) continue;
      if (task_.first_partial_row < 0) {
        T* out = Absorbed(half);
        ForEachPair(half, [&](int col, float low, float high) {
          *reinterpret_cast<uint32_t*>(out + col) = PackPair<T>(low, high);
        });
        continue;
      }
      const int row = task_.first_partial_row + RowOf(half);
      float* out = args_.work.partial_outputs + row * kLatentDim + FirstPair();
      ForEachPair(half, [&](int col, float low, float high) {
        *reinterpret_cast<float2*>(out + col) = {low, high};
      });
      if (Member() == 0 && LaneIndex() % 4 == 0) {
        args_.work.partial_weights[row] = half == 0 ? weights.x : weights.y;
      }
    }
  }

 private:
  __device__ static int Team() { return WarpIndex() / S::kTeamWarps; }
  __device__ static int Member() { return WarpIndex() % S::kTeamWarps; }
  __device__ static int FirstPair() { return LaneIndex() % 4 * S::kPairStride; }
  // Among the block's rows.
  __device__ static int RowOf(int half) { return 16 * Team() + 8 * half + LaneIndex() / 4; }

  __device__ int PositionOf(int row) const {
    return task_.seq_position + args_.work.TokenOfRow(task_.row_in_seq + row);
  }

  __device__ T* Absorbed(int half) const {
    return static_cast<T*>(args_.absorbed.data) + (task_.first_row + RowOf(half)) * kEntryDim +
           FirstPair();
  }

  __device__ void Score(uint32_t keys, Scores& scores) const {
    const int lane = LaneIndex();
#pragma unroll
    for (int k = 0; k < S::kQueryCols / 16; ++k) {
      if constexpr (S::kIsFp8) {
        const uint4 b = LoadMatrices(keys + lane * S::kEntryStride + 16 * k);
        const uint32_t codes[] = {b.x, b.y, b.z, b.w};
#pragma unroll
        for (int n = 0; n < kTiles; ++n) {
          Mma<T>(scores[n], queries_[k], WidenE4M3<T>(codes[n], 0, 1),
                 WidenE4M3<T>(codes[n], 2, 3));
        }
      } else {
        const uint32_t own =
            keys + (lane / 16 * 8 + lane % 8) * S::kEntryStride + lane / 8 % 2 * 16;
#pragma unroll
        for (int n = 0; n < kTiles; n += 2) {
          const uint4 b = LoadMatrices(own + 8 * n * S::kEntryStride + 32 * k);
          Mma<T>(scores[n], queries_[k], b.x, b.y);
          Mma<T>(scores[n + 1], queries_[k], b.z, b.w);
        }
      }
    }
  }

  // `exchange` is [member][tile][lane], from this lane on. Every member gets the same bits.
  __device__ static void SumOverTeam(Scores& scores, float4* exchange) {
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      exchange[(Member() * kTiles + n) * kWarpSize] = {scores[n][0], scores[n][1], scores[n][2],
                                                       scores[n][3]};
    }
    NamedBarrierSync(1 + Team(), S::kTeamWarps * kWarpSize);
#pragma unroll
    for (int i = 0; i < S::kTeamWarps * kTiles; ++i) {
      const float4 part = exchange[i * kWarpSize];
      const float parts[] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& score = scores[i % kTiles][j];
        score = i < kTiles ? parts[j] : score + parts[j];
      }
    }
  }

  __device__ void AddLatents(uint32_t latents, const Scores& scores) {
    const int lane = LaneIndex();
    uint4 weights[kTiles / 2];
#pragma unroll
    for (int k = 0; k < kTiles / 2; ++k) {
      weights[k] = attention_.PackWeights(scores[2 * k], scores[2 * k + 1]);
    }
#pragma unroll
    for (int run = 0; run < S::kOutputCols / 16; ++run) {
      float (&left)[4] = attention_.output[2 * run];
      float (&right)[4] = attention_.output[2 * run + 1];
      if constexpr (S::kIsFp8) {
        // The two tiles take the even and the odd columns.
        const uint4 b = LoadMatricesTransposed(latents + lane * S::kEntryStride + 16 * run);
        Mma<T>(left, weights[0], WidenE4M3<T>(b.x, 0, 2), WidenE4M3<T>(b.y, 0, 2));
        Mma<T>(right, weights[0], WidenE4M3<T>(b.x, 1, 3), WidenE4M3<T>(b.y, 1, 3));
        Mma<T>(left, weights[1], WidenE4M3<T>(b.z, 0, 2), WidenE4M3<T>(b.w, 0, 2));
        Mma<T>(right, weights[1], WidenE4M3<T>(b.z, 1, 3), WidenE4M3<T>(b.w, 1, 3));
      } else {
        const uint32_t own = latents + lane % 16 * S::kEntryStride + lane / 16 * 16;
#pragma unroll
        for (int k = 0; k < kTiles / 2; ++k) {
          const uint4 b = LoadMatricesTransposed(own + 16 * k * S::kEntryStride + 32 * run);
          Mma<T>(left, weights[k], b.x, b.y);
          Mma<T>(right, weights[k], b.z, b.w);
        }
      }
    }
  }

  // Calls body(col, low, high) for this lane's outputs of a row, counting from FirstPair.
  template <typename Body>
  __device__ void ForEachPair(int half, Body body) const {
#pragma unroll
    for (int run = 0; run < S::kOutputCols / 16; ++run) {
      const float* left = &attention_.output[2 * run][2 * half];
      const float* right = &attention_.output[2 * run + 1][2 * half];
      const int col = Member() * S::kOutputCols + 16 * run;
      body(col, left[0], S::kIsFp8 ? right[0] : left[1]);
      body(col + S::kSecondPair, S::kIsFp8 ? left[1] : right[0], right[1]);
    }
  }

  const AbsorbedAttentionArgs& args_;
  const Task& task_;
  uint4 queries_[S::kQueryCols / 16];
  WarpAttention<T, S::kOutputCols> attention_;  // But for its queries.
};

// Grid: the blocks of each split, or of each tile.
template <typename T, typename S>
__global__ void __launch_bounds__(S::kThreads, S::kRows == kNarrowRows ? 2 : 1)
    AbsorbedAttentionKernel(const __grid_constant__ AbsorbedAttentionArgs args, bool decodes) {
  extern __shared__ __align__(128) char shared[];
  LetNextKernelStart();
  WaitForEarlierKernels();
  const Task task = decodes ? DecodeTask<S>(args) : PrefillTask<S>(args.work);
  if (task.num_rows == 0) return;

  const auto stage_of = [&](uint32_t turn) {
    return SharedAddress(shared) + S::kScoreBytes + turn % S::kStages * S::kStageBytes;
  };
  EntryCopier<S> copier(args, task);
#pragma unroll
  for (int turn = 0; turn < S::kStages - 1; ++turn) copier.StartNext(stage_of(turn));
  TeamMember<T, S> member(args, task);
  for (int turn = 0, key = task.begin; key < task.end; ++turn, key += S::kKeys) {
    WaitForCopies<S::kStages - 2>();
    __syncthreads();  // This stage is full, and every warp has left the one before and its scores.
    copier.StartNext(stage_of(turn + S::kStages - 1));
    if (member.HasRows()) member.Attend(stage_of(turn), key, reinterpret_cast<float4*>(shared));
  }
  member.WriteOutput();
}

template <int kRows>
void LaunchWith(const Stream& stream, const AbsorbedAttentionArgs& args, int blocks, bool decodes) {
  WithElementType(args.absorbed.dtype, [&]<typename T>(T) {
    const auto launch = [&]<typename S>(S) {
      Launch(stream, AbsorbedAttentionKernel<T, S>,
             {dim3(blocks), S::kThreads, S::kSharedBytes, kLargestCarveout}, args, decodes);
    };
    if (args.cache.dtype == DType::kFp8) {
      launch(Shape<kRows, true>{});
    } else {
      launch(Shape<kRows, false>{});
    }
  });
}

}  // namespace

void LaunchAbsorbedAttention(const Stream& stream, const AbsorbedAttentionArgs& args) {
  const AttentionWork& work = args.work;
  const Batch& batch = args.batch;
  if (batch.num_decode_seqs < batch.num_seqs) {
    const int blocks = work.MaxTiles(batch) * (kPrefillRows / kWideRows);
    LaunchWith<kWideRows>(stream, args, blocks, /*decodes=*/false);
  }
  if (batch.num_decode_seqs == 0) return;
  const int blocks = work.MaxSplits(batch.num_decode_seqs) * work.blocks_per_split;
  if (LatentDecodeRows(work.group_size) == kNarrowRows) {
    LaunchWith<kNarrowRows>(stream, args, blocks, /*decodes=*/true);
  } else {
    LaunchWith<kWideRows>(stream, args, blocks, /*decodes=*/true);
  }
}

}  // namespace baton::cuda
