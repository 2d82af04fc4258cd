// Builds ragged batches over a paged KV cache, for the op suite and the kernel benchmarks.
// DeviceBatch is for the thread that drives the back end; the rest is pure.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/host_matrix.h"

namespace baton {

struct PrefillShape {
  int num_tokens = 0;
  int num_cached = 0;  // Tokens before those.
};

struct BatchShape {
  // The length of each decode sequence, its new token included. 0 is padding.
  std::vector<int> decodes;
  std::vector<PrefillShape> prefills;
};

// The arrays of a Batch. Blocks are dealt in shuffled order, and a few of them to nobody.
struct HostBatch {
  HostBatch(const BatchShape& shape, Random& random);

  int num_tokens() const { return query_starts.back(); }
  int num_seqs() const { return static_cast<int>(seq_lens.size()); }
  int SlotOf(int seq, int position) const;

  int num_decode_seqs = 0;
  int num_blocks = 0;  // That the cache must have.
  std::vector<int32_t> positions;
  std::vector<int32_t> slots;
  std::vector<int32_t> query_starts = {0};
  std::vector<int32_t> seq_lens;
  std::vector<int32_t> block_table_starts;
  std::vector<int32_t> block_tables;
};

class DeviceBatch {
 public:
  DeviceBatch(Backend& backend, const HostBatch& batch);

  const Batch& view() const { return view_; }

  // Replaces the arrays, as for a graph's replay. `batch` has the same counts and no more blocks.
  void Write(const HostBatch& batch);

 private:
  DeviceArray<int32_t> positions_;
  DeviceArray<int32_t> slots_;
  DeviceArray<int32_t> query_starts_;
  DeviceArray<int32_t> seq_lens_;
  DeviceArray<int32_t> block_table_starts_;
  DeviceArray<int32_t> block_tables_;
  Batch view_;
};

struct Heads {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;

  int group_size() const { return num_heads / num_kv_heads; }
  int qkv_cols() const { return (num_heads + 2 * num_kv_heads) * head_dim; }

  // These see a cache as a matrix with one key or value in each row.
  int CacheRows(int num_blocks) const { return num_blocks * 2 * num_kv_heads * kBlockSize; }
  int KeyRow(int slot, int kv_head) const {
    return CacheRows(slot / kBlockSize) + kv_head * kBlockSize + slot % kBlockSize;
  }
  int ValueRow(int slot, int kv_head) const { return KeyRow(slot, num_kv_heads + kv_head); }
  KvCache AsCache(const Matrix& matrix) const {
    return {matrix.data, matrix.dtype, matrix.rows / CacheRows(1), num_kv_heads, head_dim};
  }
};

// As RopeStoreArgs::cos_sin.
HostMatrix CosSinTable(int num_positions, int rotary_dim);

// Standard normal keys and values for every token of the batch's sequences, and NaN elsewhere.
HostMatrix RandomCache(const HostBatch& batch, const Heads& heads, DType dtype, Random& random);

// A qkv matrix whose queries have peaked scores, and whose keys and values are NaN. Most queries
// are aimed at one token, just inside or just outside what they may see, so a mask that is off by
// one changes the output entirely.
HostMatrix AimedQueries(const HostBatch& batch, const Heads& heads, const HostMatrix& cache,
                        float scale, int sliding_window, DType dtype, Random& random);

}  // namespace baton
