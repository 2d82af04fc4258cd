#include "worker/quantize/shard_writer.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <system_error>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "proto/json.h"

namespace baton {
namespace {

constexpr int64_t kAlignment = 8;
constexpr int64_t kUsualEntryBytes = 160;
constexpr int64_t kMaxHeaderBytes = int64_t{4} << 20;
// An offset has fewer digits than this one.
constexpr int64_t kLongestOffset = int64_t{1} << 50;

std::string HeaderEntry(const StoredTensor& tensor, int64_t offset) {
  return absl::StrFormat(R"(,%s:{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
                         DumpJson(tensor.name), tensor.dtype, absl::StrJoin(tensor.shape, ","),
                         offset, offset + std::ssize(tensor.bytes));
}

}  // namespace

ShardWriter::ShardWriter(std::filesystem::path folder, int64_t max_shard_bytes, int64_t max_tensors)
    : folder_(std::move(folder)),
      max_shard_bytes_(max_shard_bytes),
      header_room_(std::min((max_tensors + 1) * kUsualEntryBytes, kMaxHeaderBytes)) {}

std::filesystem::path ShardWriter::UnnamedPath(int shard) const {
  return folder_ / absl::StrCat("shard-", shard);
}

absl::Status ShardWriter::Add(const StoredTensor& tensor) {
  const int64_t size = std::ssize(tensor.bytes);
  const int64_t entry_bytes = std::ssize(HeaderEntry(tensor, kLongestOffset));
  if (shard_ && (shard_->promised_bytes + size > max_shard_bytes_ ||
                 shard_->promised_header_bytes + entry_bytes > header_room_)) {
    ABSL_RETURN_IF_ERROR(EndShard());
  }
  if (!shard_) {
    ABSL_ASSIGN_OR_RETURN(OpenFile file, OpenFile::Create(UnnamedPath(num_shards_++)));
    shard_.emplace(Shard{std::move(file)});
    shard_->promised_header_bytes = std::ssize(shard_->header) + 1;
  }
  shard_->promised_bytes += size;
  shard_->promised_header_bytes += entry_bytes;
  if (shard_->promised_header_bytes > header_room_) {
    return absl::InvalidArgumentError(
        absl::StrCat("the name of tensor ", tensor.name, " is too long"));
  }
  total_bytes_ += size;
  shard_of_tensor_.emplace_back(tensor.name, num_shards_ - 1);
  if (size % kAlignment == 0) return Append(*shard_, tensor);
  shard_->uneven.emplace_back(tensor, tensor.bytes);
  return absl::OkStatus();
}

absl::Status ShardWriter::Append(Shard& shard, const StoredTensor& tensor) const {
  const int64_t offset = shard.written_bytes;
  shard.header += HeaderEntry(tensor, offset);
  shard.written_bytes += std::ssize(tensor.bytes);
  return shard.file.WriteAt(sizeof(uint64_t) + header_room_ + offset, tensor.bytes);
}

absl::Status ShardWriter::EndShard() {
  if (!shard_) return absl::OkStatus();
  Shard& shard = *shard_;
  std::ranges::stable_sort(shard.uneven, std::greater(),
                           [](const auto& entry) { return std::countr_zero(entry.second.size()); });
  for (auto& [tensor, bytes] : shard.uneven) {
    tensor.bytes = bytes;
    ABSL_RETURN_IF_ERROR(Append(shard, tensor));
  }
  shard.header += '}';
  shard.header.resize(header_room_, ' ');
  shard.header.insert(0, reinterpret_cast<const char*>(&header_room_), sizeof(header_room_));
  ABSL_RETURN_IF_ERROR(shard.file.WriteAt(0, shard.header));
  ABSL_RETURN_IF_ERROR(shard.file.Sync());
  shard_.reset();
  return absl::OkStatus();
}

absl::Status ShardWriter::Finish() {
  ABSL_RETURN_IF_ERROR(EndShard());
  const auto name_of = [this](int shard) -> std::string {
    if (num_shards_ == 1) return "model.safetensors";
    return absl::StrFormat("model-%05d-of-%05d.safetensors", shard + 1, num_shards_);
  };
  for (int shard = 0; shard < num_shards_; ++shard) {
    std::error_code error;
    std::filesystem::rename(UnnamedPath(shard), folder_ / name_of(shard), error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot write " + name_of(shard));
  }
  if (num_shards_ == 1) return absl::OkStatus();
  const auto append_entry = [&name_of](std::string* out, const auto& entry) {
    absl::StrAppend(out, "    ", DumpJson(entry.first), ": \"", name_of(entry.second), "\"");
  };
  return WriteNewFile(
      folder_ / "model.safetensors.index.json",
      absl::StrCat("{\n  \"metadata\": {\"total_size\": ", total_bytes_,
                   "},\n  \"weight_map\": {\n",
                   absl::StrJoin(shard_of_tensor_, ",\n", append_entry), "\n  }\n}\n"));
}

}  // namespace baton
