#include "kernels/cuda/attention/work.h"
#include "kernels/cuda/device/dependency.cuh"
#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/launch.cuh"

namespace baton::cuda {
namespace {

constexpr int kThreads = 512;

// Below this many keys, merging a split costs more than reading it in parallel saves.
constexpr int kMinSplitKeys = 128;

// Copies the `count` entries after list[capacity] to the list, costliest first, so that the GPU
// does not end up waiting for one long block. Zeroes the rest.
template <typename Entry>
__device__ void SortIntoList(Entry* list, int count, int capacity) {
  const Entry* unsorted = list + capacity;
  for (int i = threadIdx.x; i < capacity; i += kThreads) {
    if (i >= count) {
      list[i] = {};
      continue;
    }
    const Entry entry = unsorted[i];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < count; ++other) {
      const int cost = unsorted[other].cost;
      rank += cost > entry.cost || (cost == entry.cost && other < i);
    }
    list[rank] = entry;
  }
}

__device__ void PlanDecode(const Batch& batch, const AttentionWork& work) {
  __shared__ int num_splits;
  __shared__ int num_partials;
  if (threadIdx.x == 0) num_splits = num_partials = 0;
  long long keys = 0;
  for (int seq = threadIdx.x; seq < batch.num_decode_seqs; seq += kThreads) {
    keys += batch.seq_lens[seq];
  }
  keys = BlockReduce(keys, Plus{});
  const auto share = static_cast<int>(
      max(CeilDiv<long long>(keys, work.target_splits), static_cast<long long>(kMinSplitKeys)));

  const int capacity = work.MaxSplits(batch.num_decode_seqs);
  for (int seq = threadIdx.x; seq < batch.num_decode_seqs; seq += kThreads) {
    const int seq_len = batch.seq_lens[seq];
    const int table_start = batch.block_table_starts[seq];
    const int count = max(1, CeilDiv(seq_len, share));
    const int first_partial = count > 1 ? atomicAdd(&num_partials, count) : 0;
    DecodeSplit* splits = work.splits + capacity + atomicAdd(&num_splits, count);
    for (int i = 0; i < count; ++i) {
      splits[i] = {seq_len / count, seq, seq_len, table_start, i, count, first_partial};
    }
  }
  __syncthreads();
  SortIntoList(work.splits, num_splits, capacity);
}

__device__ void PlanPrefill(const Batch& batch, const AttentionWork& work) {
  __shared__ int num_tiles;
  if (threadIdx.x == 0) num_tiles = 0;
  __syncthreads();
  const int capacity = work.MaxTiles(batch);
  for (int seq = batch.num_decode_seqs + threadIdx.x; seq < batch.num_seqs; seq += kThreads) {
    const int first_token = batch.query_starts[seq];
    const int query_len = batch.query_starts[seq + 1] - first_token;
    const int seq_len = batch.seq_lens[seq];
    const int table_start = batch.block_table_starts[seq];
    const int count = CeilDiv(query_len * work.group_size, kPrefillRows);
    PrefillTile* tiles = work.tiles + capacity + atomicAdd(&num_tiles, count);
    for (int i = 0; i < count; ++i) {
      const int queries = min(query_len, CeilDiv((i + 1) * kPrefillRows, work.group_size));
      const int keys = seq_len - query_len + queries;
      tiles[i] = {keys, first_token, query_len, seq_len, table_start, i * kPrefillRows};
    }
  }
  __syncthreads();
  SortIntoList(work.tiles, num_tiles, capacity);
}

// Block 0 plans the decode sequences, and block 1 the others.
__global__ void __launch_bounds__(kThreads)
    PlanAttentionKernel(const Batch batch, const AttentionWork work) {
  LetNextKernelStart();
  WaitForEarlierKernels();
  if (blockIdx.x == 0) {
    PlanDecode(batch, work);
  } else {
    PlanPrefill(batch, work);
  }
}

}  // namespace

void LaunchPlanAttention(const Stream& stream, const Batch& batch, const AttentionWork& work) {
  Launch(stream, PlanAttentionKernel, {dim3(2), kThreads}, batch, work);
}

}  // namespace baton::cuda
