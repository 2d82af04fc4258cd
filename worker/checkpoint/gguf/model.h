// A model in GGUF: one file, or the parts NAME-00001-of-0000N.gguf and so on, of which the first
// has the metadata. Immutable once opened; safe from any thread.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/formats/ggml.h"
#include "worker/checkpoint/gguf/file.h"

namespace baton {

// Inside a mapped file, apart from every other tensor, and as large as its shape and type say.
struct GgufTensor {
  std::string_view name;
  std::vector<int64_t> shape;  // Outermost first.
  const GgmlType* type = nullptr;
  std::string_view bytes;
};

// The file that has the metadata, given any part. Looks at no tensor.
absl::StatusOr<GgufFile> OpenGgufMetadata(const std::filesystem::path& path);

class GgufModel {
 public:
  using Tensors = std::map<std::string_view, GgufTensor>;

  // `path` is any of the parts. Refuses a tensor of a type that Baton does not read.
  static absl::StatusOr<GgufModel> Open(const std::filesystem::path& path);

  const GgufFile& first_part() const { return parts_.front(); }
  const Tensors& tensors() const { return tensors_; }
  // Null if there is none.
  const GgufTensor* Find(std::string_view name) const;

  // The tensor `name`, which must have `shape`.
  absl::StatusOr<const GgufTensor*> Get(std::string_view name,
                                        const std::vector<int64_t>& shape) const;
  // Likewise, and it must be of a plain type.
  absl::StatusOr<std::vector<float>> GetVector(std::string_view name, int size) const;

 private:
  GgufModel() = default;

  absl::Status AddPart(GgufFile part);

  std::vector<GgufFile> parts_;
  Tensors tensors_;
};

}  // namespace baton
