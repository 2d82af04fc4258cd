// The tensors of one module, as an importer takes them. Every error names the tensor, and a tensor
// that nobody took is an error too, since it may change what the module computes. For one thread.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/checkpoint/safetensors_folder.h"

namespace baton {

struct ModuleName {
  std::string_view name;  // Such as "model.layers.0.mlp.up_proj".
  bool is_embedding = false;
};

using TensorShape = std::vector<int64_t>;

// A `suffix` is what follows the module's name and a dot.
class ModuleTensors {
 public:
  // `rows` and `cols` are those of the weight, according to the model's configuration.
  ModuleTensors(const SafetensorsFolder& files, const ModuleName& module, int rows, int cols)
      : files_(files), module_(module), rows_(rows), cols_(cols) {}

  const ModuleName& module() const { return module_; }
  int rows() const { return rows_; }
  int cols() const { return cols_; }

  // Null if there is none.
  const StoredTensor* Find(std::string_view suffix) const;

  // Extents of 1 do not count in the shape, as producers differ in them.
  absl::StatusOr<const StoredTensor*> Take(std::string_view suffix,
                                           std::initializer_list<std::string_view> dtypes,
                                           const TensorShape& shape);
  absl::StatusOr<std::vector<int64_t>> TakeIntegers(std::string_view suffix, int count);
  // One float, finite and not negative.
  absl::StatusOr<float> TakeGlobalScale(std::string_view suffix);
  // Reads the group of each column. Returns the columns sorted by group, or nothing if they are.
  absl::StatusOr<std::vector<int32_t>> TakeColumnOrder(std::string_view suffix, int group_size);
  // Lets a tensor pass without taking it.
  void Skip(std::string_view suffix) { taken_.emplace_back(suffix); }

  // Only a bias may be left, and what describes how to round activations or the KV cache.
  absl::Status CheckNothingIsLeft() const;

  // "tensor NAME PROBLEM"
  absl::Status Invalid(std::string_view suffix, std::string_view problem) const;

 private:
  const SafetensorsFolder& files_;
  const ModuleName module_;
  const int rows_;
  const int cols_;
  std::vector<std::string> taken_;
};

// Whether any of a tensor's elements, of `element_bytes` each, has every bit of `mask` set. Reads a
// large tensor on several threads.
bool AnyElementHasBits(const StoredTensor& tensor, int element_bytes, uint32_t mask);

// Refuses NaN and infinity in a tensor of any float type.
absl::Status CheckFinite(const StoredTensor& tensor);

}  // namespace baton
