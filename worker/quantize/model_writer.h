// The tensors of a quantized model: those that an algorithm makes, and then the rest of the source
// model's as they are. For the thread that drives the device.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "worker/checkpoint/safetensors_folder.h"
#include "worker/quantize/outline.h"
#include "worker/quantize/shard_writer.h"
#include "worker/quantize/workbench.h"

namespace baton {

// Over the modules since the last Take.
struct Tally {
  int64_t num_weights = 0;
  int64_t source_bytes = 0;
  int64_t bytes = 0;
  Energy weighted_errors;  // Each module's relative error, times its number of weights.
};

class ModelWriter {
 public:
  // `check` is asked often whether the work should go on. `source` must outlive this.
  ModelWriter(const SafetensorsFolder& source, ShardWriter shards,
              std::function<absl::Status()> check)
      : source_(source), shards_(std::move(shards)), check_(std::move(check)) {}

  const SafetensorsFolder& source() const { return source_; }
  absl::Status Check() const { return check_(); }

  // A tensor of a quantized module. `dtype` is as safetensors spells it.
  template <typename T>
  absl::Status Add(const Module& module, std::string_view suffix, std::string dtype,
                   std::vector<int64_t> shape, const std::vector<T>& values) {
    return AddBytes(module,
                    {std::string(suffix),
                     std::move(dtype),
                     std::move(shape),
                     {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)}});
  }
  // After its last tensor. `errors` are relative to the plain module.
  absl::Status EndModule(const Module& module, const Energy& errors);
  Tally TakeTally() { return std::exchange(tally_, {}); }

  // Writes a plain tensor of the source with other values, in its own type. edit(index, value)
  // gives each.
  absl::Status Rewrite(const StoredTensor& tensor, absl::FunctionRef<float(int64_t, float)> edit);

  absl::Status Finish();
  int64_t total_bytes() const { return shards_.total_bytes(); }

 private:
  // `tensor` is named by its suffix.
  absl::Status AddBytes(const Module& module, StoredTensor tensor);

  const SafetensorsFolder& source_;
  ShardWriter shards_;
  const std::function<absl::Status()> check_;
  absl::flat_hash_set<const StoredTensor*> replaced_;
  Tally tally_;
};

// Lets go of the pages of a mapped tensor, which are read again if they are needed.
void ReleasePages(const StoredTensor& tensor);

}  // namespace baton
