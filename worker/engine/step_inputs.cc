#include "worker/engine/step_inputs.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/kv_layout.h"

namespace baton {
namespace {

// Of every array, so that kernels may use their widest loads.
constexpr size_t kAlignment = 16;

// Writes the arrays that the forward pass reads. Returns the length of the block tables.
int PackBatch(const StepPlan& plan, const StepShape& shape, int row_length, void* buffer) {
  const StepLayout layout(shape);
  auto* token_indices = ArrayAt<int32_t>(buffer, layout.token_indices);
  auto* positions = ArrayAt<int32_t>(buffer, layout.positions);
  auto* slots = ArrayAt<int32_t>(buffer, layout.slots);
  auto* query_starts = ArrayAt<int32_t>(buffer, layout.query_starts);
  auto* seq_lens = ArrayAt<int32_t>(buffer, layout.seq_lens);
  auto* block_table_starts = ArrayAt<int32_t>(buffer, layout.block_table_starts);
  auto* logit_rows = ArrayAt<int32_t>(buffer, layout.logit_rows);
  auto* block_tables = ArrayAt<int32_t>(buffer, layout.block_tables);

  // A layer stores all of a step's KV before it attends. So each drafted token can pass for a
  // sequence that decodes, on the blocks of its own, and the graphs for decoding serve as they are.
  const bool splits_drafts = shape.num_decode_seqs == shape.num_seqs;
  int seq = 0;
  int token = 0;
  int num_logit_rows = 0;
  int num_blocks = 0;
  for (const StepEntry& entry : plan.entries) {
    const Sequence& sequence = *entry.sequence;
    const int seq_len = entry.start + entry.num_tokens;
    const int num_parts = splits_drafts ? entry.num_tokens : 1;
    for (int part = 0; part < num_parts; ++part, ++seq) {
      query_starts[seq] = token + part;
      seq_lens[seq] = seq_len - (num_parts - 1 - part);
      block_table_starts[seq] = num_blocks;
    }
    for (int position = entry.start; position < seq_len; ++position, ++token) {
      const BlockId block = sequence.block_table[position / kBlockSize];
      token_indices[token] = sequence.row * row_length + position;
      positions[token] = position;
      slots[token] = block * kBlockSize + position % kBlockSize;
    }
    for (int row = token - entry.num_samples(); row < token; ++row) {
      logit_rows[num_logit_rows++] = row;
    }
    const int table_length = CeilDiv(seq_len, kBlockSize);
    std::copy_n(sequence.block_table.begin(), table_length, block_tables + num_blocks);
    num_blocks += table_length;
  }

  for (; seq < shape.num_seqs; ++seq, ++token) {
    query_starts[seq] = token;
    seq_lens[seq] = 0;
    block_table_starts[seq] = 0;
    token_indices[token] = token_indices[0];  // Padding is embedded too, so it needs a real id.
    positions[token] = 0;
    slots[token] = -1;
  }
  query_starts[seq] = token;
  std::fill(logit_rows + num_logit_rows, logit_rows + shape.num_logit_rows, 0);
  return num_blocks;
}

std::vector<AdapterTile> MakeAdapterTiles(const StepPlan& plan) {
  std::vector<AdapterTile> tiles;
  // By slot: its last tile, and how many tokens that has.
  absl::flat_hash_map<int, std::pair<size_t, int>> open;
  int end = 0;
  for (const StepEntry& entry : plan.entries) {
    end += entry.num_tokens;
    const int slot = entry.sequence->adapter_slot;
    if (slot == kNoSlot) continue;
    auto& [tile, count] = open.try_emplace(slot, 0, kAdapterTileTokens).first->second;
    for (int token = end - entry.num_tokens; token < end; ++token) {
      if (count == kAdapterTileTokens) {
        tile = tiles.size();
        count = 0;
        tiles.emplace_back(slot).tokens.fill(-1);
      }
      tiles[tile].tokens[count++] = token;
    }
  }
  return tiles;
}

size_t SamplingOffset(const StepLayout& layout, size_t num_blocks) {
  return RoundUp(layout.block_tables + num_blocks * sizeof(int32_t), kAlignment);
}

}  // namespace

StepShape StepShape::Of(const StepPlan& plan) {
  StepShape shape = {.num_tokens = plan.num_tokens,
                     .num_seqs = static_cast<int>(plan.entries.size()),
                     .num_logit_rows = plan.num_samples,
                     .num_adapter_tiles = static_cast<int>(MakeAdapterTiles(plan).size())};
  for (const StepEntry& entry : plan.entries) {
    if (entry.num_tokens > 1) break;
    ++shape.num_decode_seqs;
  }
  return shape;
}

StepLayout::StepLayout(const StepShape& shape) {
  size_t end = 0;
  const auto place = [&end](int count, size_t element_bytes) {
    return std::exchange(end, RoundUp(end + count * element_bytes, kAlignment));
  };
  token_indices = place(shape.num_tokens, sizeof(int32_t));
  positions = place(shape.num_tokens, sizeof(int32_t));
  slots = place(shape.num_tokens, sizeof(int32_t));
  query_starts = place(shape.num_seqs + 1, sizeof(int32_t));
  seq_lens = place(shape.num_seqs, sizeof(int32_t));
  block_table_starts = place(shape.num_seqs, sizeof(int32_t));
  logit_rows = place(shape.num_logit_rows, sizeof(int32_t));
  sample_params = place(shape.num_logit_rows, sizeof(SampleParams));
  adapter_tiles = place(shape.num_adapter_tiles, sizeof(AdapterTile));
  block_tables = end;
}

size_t MaxStepBytes(const DecoderLimits& limits, int vocab_size) {
  const StepLayout layout({.num_tokens = limits.max_num_tokens,
                           .num_seqs = limits.max_num_seqs,
                           .num_logit_rows = limits.max_num_seqs,
                           .num_adapter_tiles = limits.MaxAdapterTiles(limits.max_num_tokens)});
  const size_t num_seqs = limits.max_num_seqs;
  return SamplingOffset(layout, num_seqs * CeilDiv(limits.max_model_len, kBlockSize)) +
         MaxSamplingBytes(limits.max_num_seqs, vocab_size);
}

SamplingLayout PackStep(const StepPlan& plan, const StepShape& shape, int row_length,
                        int vocab_size, void* buffer) {
  const StepLayout layout(shape);
  if (shape.num_adapter_tiles > 0) {
    std::vector<AdapterTile> tiles = MakeAdapterTiles(plan);
    tiles.resize(shape.num_adapter_tiles);
    std::ranges::copy(tiles, ArrayAt<AdapterTile>(buffer, layout.adapter_tiles));
  }
  const size_t offset = SamplingOffset(layout, PackBatch(plan, shape, row_length, buffer));
  return PackSampling(plan, row_length, vocab_size,
                      ArrayAt<SampleParams>(buffer, layout.sample_params),
                      static_cast<std::byte*>(buffer), offset);
}

Batch BatchAt(void* buffer, const StepShape& shape) {
  const StepLayout layout(shape);
  return {.num_tokens = shape.num_tokens,
          .num_seqs = shape.num_seqs,
          .num_decode_seqs = shape.num_decode_seqs,
          .positions = ArrayAt<int32_t>(buffer, layout.positions),
          .slots = ArrayAt<int32_t>(buffer, layout.slots),
          .query_starts = ArrayAt<int32_t>(buffer, layout.query_starts),
          .seq_lens = ArrayAt<int32_t>(buffer, layout.seq_lens),
          .block_table_starts = ArrayAt<int32_t>(buffer, layout.block_table_starts),
          .block_tables = ArrayAt<int32_t>(buffer, layout.block_tables)};
}

}  // namespace baton
