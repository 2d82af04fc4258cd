// What the benchmarks of ops share: a back end, random inputs on it, and timing by graph replays.
// For one thread. Any failure ends the process.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace baton {

template <typename T>
T OrDie(absl::StatusOr<T> result) {
  QCHECK_OK(result.status());
  return *std::move(result);
}

// `count` sequences that each add `query_len` tokens to reach `seq_len`.
struct Sequences {
  int count;
  int query_len;
  int seq_len;
};

class OpBench {
 protected:
  // The blocks that a cache must have for MakeBatch.
  static constexpr int kCacheBlocks = 256 * 2048 / kBlockSize;

  // The subclass prepares the back end.
  explicit OpBench(bool on_cpu);
  ~OpBench() { backend_->Synchronize(); }

  // Device memory lasts as long as the benchmark.
  void* Allocate(size_t bytes);

  template <typename T>
  T* Upload(const std::vector<T>& values) {
    void* device = Allocate(values.size() * sizeof(T));
    backend_->CopyToDevice(device, values.data(), values.size() * sizeof(T));
    backend_->Synchronize();
    return static_cast<T*>(device);
  }

  // Standard normal values. Zeros would flatter a GPU, which draws less power on them.
  Matrix Normal(int rows, int cols, DType dtype);
  Matrix Normal(int rows, int cols) { return Normal(rows, cols, backend_->activation_dtype()); }

  // The sequences' blocks are scattered over the cache, as they are after a while under load.
  Batch MakeBatch(const std::vector<Sequences>& groups);

  // The time of one call: the median of several replays of enqueue(0) to enqueue(calls - 1).
  double Seconds(int calls, const std::function<void(int)>& enqueue);

  const std::unique_ptr<Backend> backend_;
  std::mt19937 random_;

 private:
  std::vector<Buffer> buffers_;
};

}  // namespace baton
