// Writes tensors to safetensors files as they come, and keeps none of any size. For one thread.
//
// A file's header precedes its tensors, so room is left for it and padded with spaces, as the
// format allows. A file ends when it or its header is full.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/quantize/files.h"

namespace baton {

class ShardWriter {
 public:
  // `max_tensors` is a guess, from above, of how many there will be.
  ShardWriter(std::filesystem::path folder, int64_t max_shard_bytes, int64_t max_tensors);

  absl::Status Add(const StoredTensor& tensor);
  // Names the files, and writes their index if there are several.
  absl::Status Finish();

  // Of the tensors so far.
  int64_t total_bytes() const { return total_bytes_; }

 private:
  struct Shard {
    OpenFile file;
    std::string header = R"({"__metadata__":{"format":"pt"})";
    int64_t written_bytes = 0;
    // These count the tensors below too.
    int64_t promised_header_bytes = 0;
    int64_t promised_bytes = 0;
    // Tensors whose size would leave the next one unaligned go last. Each has its bytes beside it.
    std::vector<std::pair<StoredTensor, std::string>> uneven;
  };

  std::filesystem::path UnnamedPath(int shard) const;
  absl::Status Append(Shard& shard, const StoredTensor& tensor) const;
  absl::Status EndShard();

  const std::filesystem::path folder_;
  const int64_t max_shard_bytes_;
  const int64_t header_room_;
  std::optional<Shard> shard_;
  int num_shards_ = 0;
  int64_t total_bytes_ = 0;
  std::vector<std::pair<std::string, int>> shard_of_tensor_;
};

}  // namespace baton
