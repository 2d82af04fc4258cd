// A list of what to load into a back end, and where each handle goes. Making it finds and checks
// every tensor, so that a bad checkpoint is refused before anything large is allocated.
//
// Called by the thread that drives the back end.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/rearrange.h"

namespace baton {

// In these, what the model or the shard lacks is null.
struct LinearWeights {
  Weight weight;
  const float* bias = nullptr;
};

struct NormWeights {
  const float* gain = nullptr;
  const float* bias = nullptr;
};

struct WeightStorage {
  std::vector<Buffer> buffers;
  size_t size_bytes = 0;
};

// The rows or the columns of a tensor, and those of them that this rank holds.
struct Axis {
  int size = 0;
  Range held;
};

constexpr Axis Whole(int size) { return {size, {0, size}}; }

// A module's full name, its number of outputs, and those that this rank holds.
struct ModuleRows {
  std::string name;
  int rows = 0;
  std::vector<Range> held;
  std::vector<int> order;  // Where each output is stored; empty if they are in order.
};

// One name for several `outputs` stands for a module that the checkpoint has already stacked.
std::vector<ModuleRows> Stack(const std::vector<std::string>& names,
                              const std::vector<Axis>& outputs);

struct LinearKind {
  bool bias = false;
  bool gated = false;
  bool transposed = false;
};

// The checkpoint and every destination must outlive the plan.
class WeightPlan {
 public:
  // Changes a source just before it is loaded, so that copies are held for one matrix at a time.
  using Rewrite = std::function<void(WeightSource& source, PartStorage& storage)>;

  explicit WeightPlan(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  void AddMatrix(WeightSource source, Weight& destination);
  // Quantized parts are decoded, and then `rewrite` runs if there is one.
  void AddPlainMatrix(WeightSource source, Weight& destination, Rewrite rewrite = nullptr);
  absl::Status AddLinear(const std::vector<ModuleRows>& modules, Axis inputs, LinearKind kind,
                         LinearWeights& destination);
  // The modules' tensors whose names end in `suffix`, stacked, plus `offset`.
  absl::Status AddVector(std::span<const ModuleRows> modules, std::string_view suffix, float offset,
                         const float*& destination);

  // About what Upload would take. Plain matrices count as `plain_dtype`, or without it as they are
  // stored.
  size_t Bytes(std::optional<DType> plain_dtype) const;
  absl::Status Upload(Backend& backend, WeightStorage& storage);

 private:
  struct Entry {
    WeightSource source;
    Weight* destination = nullptr;
    bool is_plain = false;
    std::vector<Rewrite> rewrites;
  };

  const Checkpoint& checkpoint_;
  std::vector<Entry> matrices_;
  // All gains and biases share one buffer. Each has its offset into vector_values_.
  std::vector<std::pair<const float**, size_t>> vectors_;
  std::vector<float> vector_values_;
};

}  // namespace baton
