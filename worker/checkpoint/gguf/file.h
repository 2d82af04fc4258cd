// One GGUF file: a header, typed metadata, a record for each tensor, and then the tensors' bytes.
// The file is mapped. Immutable once opened; safe from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/files.h"

namespace baton {

// Whether `path` is meant as a GGUF file and not as a model's folder: by its extension, or else by
// its first bytes, since some tools keep models under their checksums.
bool IsGgufPath(const std::filesystem::path& path);

// What the file says of a tensor. Nothing in it has been checked against the file's size.
struct GgufRecord {
  std::string_view name;
  std::vector<uint64_t> shape;  // Outermost first, which is the reverse of the file's order.
  uint32_t type = 0;
  uint64_t offset = 0;  // Into GgufFile::data().
};

class GgufFile {
 public:
  // An array's elements, as the file has them.
  struct Array {
    uint32_t type = 0;
    size_t size = 0;
    std::string_view bytes;
  };
  using Arrays = absl::flat_hash_map<std::string_view, Array>;

  // Checks every count and length of the header against the file.
  static absl::StatusOr<GgufFile> Open(const std::filesystem::path& path);

  const std::string& name() const { return name_; }

  // Keys are whole, such as "llama.block_count". Arrays hold vocabularies, so here they are empty,
  // and the next three read them. To those, a key that is absent is an empty array.
  const Config& metadata() const { return metadata_; }
  size_t ArraySize(std::string_view key) const;
  absl::StatusOr<std::vector<std::string_view>> GetStrings(std::string_view key) const;
  // False and true are 0 and 1.
  absl::StatusOr<std::vector<double>> GetNumbers(std::string_view key) const;

  const std::vector<GgufRecord>& records() const { return records_; }
  // From the start of the first tensor to the end of the file.
  std::string_view data() const { return data_; }
  size_t alignment() const { return alignment_; }

 private:
  GgufFile(std::string name, MappedFile mapping, Config metadata)
      : name_(std::move(name)), mapping_(std::move(mapping)), metadata_(std::move(metadata)) {}

  absl::StatusOr<Array> FindArray(std::string_view key, bool of_strings) const;

  std::string name_;
  MappedFile mapping_;
  Config metadata_;
  Arrays arrays_;
  std::vector<GgufRecord> records_;
  std::string_view data_;
  size_t alignment_ = 0;
};

}  // namespace baton
