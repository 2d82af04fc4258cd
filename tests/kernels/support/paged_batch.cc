#include "tests/kernels/support/paged_batch.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <span>
#include <utility>

#include "absl/log/check.h"

namespace baton {
namespace {

constexpr int kSpareBlocks = 3;
// The standard deviation of the scores, and what an aimed query adds to its target's: enough to
// outweigh some thousands of other tokens.
constexpr float kScoreStddev = 2;
constexpr float kAimedScore = 12;

}  // namespace

HostBatch::HostBatch(const BatchShape& shape, Random& random)
    : num_decode_seqs(static_cast<int>(shape.decodes.size())) {
  for (const int length : shape.decodes) {
    seq_lens.push_back(length);
    query_starts.push_back(query_starts.back() + 1);
  }
  for (const PrefillShape& prefill : shape.prefills) {
    seq_lens.push_back(prefill.num_cached + prefill.num_tokens);
    query_starts.push_back(query_starts.back() + prefill.num_tokens);
  }

  int num_used_blocks = 0;
  for (const int length : seq_lens) {
    block_table_starts.push_back(num_used_blocks);
    num_used_blocks += CeilDiv(length, kBlockSize);
  }
  num_blocks = num_used_blocks + kSpareBlocks;
  block_tables = random.Permutation(num_blocks);
  block_tables.resize(num_used_blocks);

  for (int seq = 0; seq < num_seqs(); ++seq) {
    for (int token = query_starts[seq]; token < query_starts[seq + 1]; ++token) {
      const int position = seq_lens[seq] - (query_starts[seq + 1] - token);
      positions.push_back(std::max(position, 0));
      slots.push_back(position < 0 ? -1 : SlotOf(seq, position));
    }
  }
}

int HostBatch::SlotOf(int seq, int position) const {
  return block_tables[block_table_starts[seq] + position / kBlockSize] * kBlockSize +
         position % kBlockSize;
}

DeviceBatch::DeviceBatch(Backend& backend, const HostBatch& batch)
    : positions_(backend, batch.positions),
      slots_(backend, batch.slots),
      query_starts_(backend, batch.query_starts),
      seq_lens_(backend, batch.seq_lens),
      block_table_starts_(backend, batch.block_table_starts),
      block_tables_(backend, batch.block_tables),
      view_{.num_tokens = batch.num_tokens(),
            .num_seqs = batch.num_seqs(),
            .num_decode_seqs = batch.num_decode_seqs,
            .positions = positions_.data(),
            .slots = slots_.data(),
            .query_starts = query_starts_.data(),
            .seq_lens = seq_lens_.data(),
            .block_table_starts = block_table_starts_.data(),
            .block_tables = block_tables_.data()} {}

void DeviceBatch::Write(const HostBatch& batch) {
  CHECK(batch.num_tokens() == view_.num_tokens && batch.num_seqs() == view_.num_seqs);
  positions_.Write(batch.positions);
  slots_.Write(batch.slots);
  query_starts_.Write(batch.query_starts);
  seq_lens_.Write(batch.seq_lens);
  block_table_starts_.Write(batch.block_table_starts);
  block_tables_.Write(batch.block_tables);
}

HostMatrix CosSinTable(int num_positions, int rotary_dim) {
  HostMatrix table(num_positions, rotary_dim);
  for (int i = 0; i < rotary_dim / 2; ++i) {
    const double frequency = std::pow(10000.0, -2.0 * i / rotary_dim);
    for (int position = 0; position < num_positions; ++position) {
      table[position][i] = std::cos(position * frequency);
      table[position][rotary_dim / 2 + i] = std::sin(position * frequency);
    }
  }
  return table;
}

HostMatrix RandomCache(const HostBatch& batch, const Heads& heads, DType dtype, Random& random) {
  HostMatrix cache(heads.CacheRows(batch.num_blocks), heads.head_dim, NAN);
  for (int seq = 0; seq < batch.num_seqs(); ++seq) {
    for (int position = 0; position < batch.seq_lens[seq]; ++position) {
      const int slot = batch.SlotOf(seq, position);
      for (int kv_head = 0; kv_head < heads.num_kv_heads; ++kv_head) {
        for (const int row : {heads.KeyRow(slot, kv_head), heads.ValueRow(slot, kv_head)}) {
          for (float& value : cache[row]) value = RoundTo(dtype, random.Normal());
        }
      }
    }
  }
  return cache;
}

HostMatrix AimedQueries(const HostBatch& batch, const Heads& heads, const HostMatrix& cache,
                        float scale, int sliding_window, DType dtype, Random& random) {
  const float stddev = kScoreStddev / (scale * std::sqrt(static_cast<float>(heads.head_dim)));
  const float pull = kAimedScore / (scale * heads.head_dim);
  HostMatrix qkv(batch.num_tokens(), heads.qkv_cols(), NAN);
  for (int seq = 0; seq < batch.num_seqs(); ++seq) {
    for (int token = batch.query_starts[seq]; token < batch.query_starts[seq + 1]; ++token) {
      const int last = batch.positions[token];
      const int first = sliding_window > 0 ? std::max(0, last + 1 - sliding_window) : 0;
      for (int head = 0; head < heads.num_heads; ++head) {
        const std::span<float> query = qkv[token].subspan(head * heads.head_dim, heads.head_dim);
        for (float& value : query) value = stddev * random.Normal();

        const int targets[] = {last, first - 1, first, last + 1, random.Below(last + 1)};
        const int target = targets[(token + head) % std::size(targets)];
        if (target < 0 || target >= batch.seq_lens[seq]) continue;
        const std::span<const float> key =
            cache[heads.KeyRow(batch.SlotOf(seq, target), head / heads.group_size())];
        for (int i = 0; i < heads.head_dim; ++i) query[i] += pull * key[i];
      }
    }
  }
  return RoundTo(dtype, std::move(qkv));
}

}  // namespace baton
