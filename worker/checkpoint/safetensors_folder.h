// A model's tensors as they lie on disk: one safetensors file, or several behind an index.
//
// The files are mapped, never copied, so they cost page cache and no anonymous memory. Immutable
// once opened; safe from any thread.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/tensor.h"
#include "worker/checkpoint/files.h"
#include "worker/checkpoint/safetensors.h"

namespace baton {

// Row-major elements inside a mapped file, at any alignment. Valid while its SafetensorsFolder
// lives.
struct TensorView {
  const void* data = nullptr;
  DType dtype = DType::kF32;
};

class SafetensorsFolder {
 public:
  // Opens model.safetensors, or else the shards that model.safetensors.index.json names, or else
  // the one safetensors file of any other name. Checks every tensor's extent against its file.
  static absl::StatusOr<SafetensorsFolder> Open(const std::filesystem::path& folder);

  bool Contains(std::string_view name) const { return tensors_.contains(name); }
  // Null if there is none.
  const StoredTensor* Find(std::string_view name) const;
  // In the order of their names.
  const std::map<std::string, StoredTensor, std::less<>>& tensors() const { return tensors_; }

  // The tensor `name`, which must have `shape` and be float32, float16 or bfloat16.
  absl::StatusOr<TensorView> Get(std::string_view name, std::span<const int64_t> shape) const;

  // Every tensor's name, type and shape, and 4 KiB from across its bytes, however the files divide
  // them. It tells checkpoints apart without reading them, unless they differ only in a few rows.
  std::string Sample() const;

 private:
  SafetensorsFolder() = default;

  absl::Status AddShards(const std::filesystem::path& index_path);
  // Maps the file for as long as this lives.
  absl::StatusOr<std::vector<StoredTensor>> MapFile(const std::filesystem::path& path);

  std::vector<MappedFile> files_;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

}  // namespace baton
