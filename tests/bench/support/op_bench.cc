#include "tests/bench/support/op_bench.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda_loader.h"
#include "kernels/float16.h"
#include "kernels/formats/small_float.h"

namespace baton {

OpBench::OpBench(bool on_cpu)
    : backend_(on_cpu ? CreateCpuBackend(0) : OrDie(CreateCudaBackend(0))) {}

void* OpBench::Allocate(size_t bytes) {
  return buffers_.emplace_back(OrDie(backend_->Allocate(bytes))).get();
}

Matrix OpBench::Normal(int rows, int cols, DType dtype) {
  constexpr int kPatternSize = 1 << 20;
  std::vector<char> pattern(kPatternSize * SizeOf(dtype));
  std::normal_distribution<float> normal;
  for (int i = 0; i < kPatternSize; ++i) {
    if (dtype == DType::kFp8) {
      pattern[i] = static_cast<char>(FloatToE4M3(normal(random_)));
    } else {
      StoreElement(pattern.data(), dtype, i, normal(random_));
    }
  }
  Matrix matrix = {nullptr, dtype, rows, cols};
  matrix.data = Allocate(matrix.size_bytes());
  for (size_t offset = 0; offset < matrix.size_bytes(); offset += pattern.size()) {
    backend_->CopyToDevice(static_cast<char*>(matrix.data) + offset, pattern.data(),
                           std::min(pattern.size(), matrix.size_bytes() - offset));
  }
  backend_->Synchronize();
  return matrix;
}

Batch OpBench::MakeBatch(const std::vector<Sequences>& groups) {
  std::vector<int32_t> blocks(kCacheBlocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random_);
  std::vector<int32_t> positions, slots, seq_lens, table_starts;
  std::vector<int32_t> query_starts = {0};
  Batch batch;
  int table_start = 0;
  for (const auto [count, query_len, seq_len] : groups) {
    for (int seq = 0; seq < count; ++seq) {
      for (int position = seq_len - query_len; position < seq_len; ++position) {
        positions.push_back(position);
        slots.push_back(blocks.at(table_start + position / kBlockSize) * kBlockSize +
                        position % kBlockSize);
      }
      query_starts.push_back(query_starts.back() + query_len);
      seq_lens.push_back(seq_len);
      table_starts.push_back(table_start);
      table_start += CeilDiv(seq_len, kBlockSize);
    }
    batch.num_seqs += count;
    if (query_len == 1) batch.num_decode_seqs += count;
  }
  batch.num_tokens = query_starts.back();
  batch.positions = Upload(positions);
  batch.slots = Upload(slots);
  batch.query_starts = Upload(query_starts);
  batch.seq_lens = Upload(seq_lens);
  batch.block_table_starts = Upload(table_starts);
  batch.block_tables = Upload(blocks);
  return batch;
}

double OpBench::Seconds(int calls, const std::function<void(int)>& enqueue) {
  using Clock = std::chrono::steady_clock;
  const auto enqueue_all = [&] {
    for (int call = 0; call < calls; ++call) enqueue(call);
  };
  enqueue_all();
  const std::unique_ptr<Graph> graph = backend_->Capture(enqueue_all);
  const auto replay = [&](int times) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < times; ++i) graph->Launch();
    backend_->Synchronize();
    return std::chrono::duration<double>(Clock::now() - start).count() / times;
  };
  // Enough replays in a row that waking this thread up does not count.
  replay(1);
  const auto times = static_cast<int>(std::ceil(0.02 / replay(1)));
  std::vector<double> samples(5);
  for (double& sample : samples) sample = replay(times);
  std::ranges::sort(samples);
  return samples[samples.size() / 2] / calls;
}

}  // namespace baton
