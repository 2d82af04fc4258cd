#include "worker/checkpoint/safetensors_folder.h"

#include <algorithm>
#include <map>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/json.h"

namespace baton {
namespace {

constexpr std::string_view kSingleName = "model.safetensors";
constexpr std::string_view kIndexName = "model.safetensors.index.json";

// The names of each shard's tensors.
using ShardIndex = std::map<std::string, absl::flat_hash_set<std::string>>;

absl::StatusOr<ShardIndex> ReadIndex(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  ABSL_ASSIGN_OR_RETURN(const Json root, ParseJson(file.contents(), path.string()));
  const Json* weight_map = FindMember(root, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object()) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " has no weight_map"));
  }
  ShardIndex index;
  for (const auto& [tensor, value] : weight_map->get_ref<const Json::object_t&>()) {
    const std::string what = absl::StrCat(path.string(), ": the shard of ", tensor);
    ABSL_ASSIGN_OR_RETURN(const std::string shard, JsonAs<std::string>(value, what));
    const std::filesystem::path relative = std::filesystem::path(shard).lexically_normal();
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
      return absl::InvalidArgumentError(
          absl::StrCat(what, " must be a file inside the folder, not \"", shard, "\""));
    }
    index[relative.string()].insert(tensor);
  }
  return index;
}

// The file that holds all the weights, if one does. AutoGPTQ, for one, names it after its settings.
std::optional<std::filesystem::path> FindWholeFile(const std::filesystem::path& folder) {
  if (EntryExists(folder / kSingleName)) return folder / kSingleName;
  if (EntryExists(folder / kIndexName)) return std::nullopt;
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::string name = entry->path().filename().string();
    if (name.starts_with('.') || name == "adapter_model.safetensors") continue;
    if (name.ends_with(".safetensors")) names.push_back(std::move(name));
  }
  // A shard whose index and siblings are missing is not whole.
  if (names.size() != 1 || absl::StrContains(names[0], "-of-0")) return std::nullopt;
  return folder / names[0];
}

// Names what the folder has instead, since that decides the remedy.
absl::Status NoWeights(const std::filesystem::path& folder) {
  std::map<std::string, std::string> name_by_extension;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    name_by_extension[entry->path().extension().string()] = entry->path().filename().string();
  }
  std::string message =
      absl::StrCat(folder.string(), " has neither ", kSingleName, " nor ", kIndexName);
  if (const auto found = name_by_extension.find(".safetensors"); found != name_by_extension.end()) {
    return absl::NotFoundError(absl::StrCat(message, ", so ", found->second, " cannot be used"));
  }
  for (const char* extension : {".bin", ".pth", ".pt"}) {
    if (const auto found = name_by_extension.find(extension); found != name_by_extension.end()) {
      absl::StrAppend(&message, "; convert ", found->second, " to safetensors");
      break;
    }
  }
  return absl::NotFoundError(message);
}

}  // namespace

absl::StatusOr<SafetensorsFolder> SafetensorsFolder::Open(const std::filesystem::path& folder) {
  ABSL_RETURN_IF_ERROR(RequireFolder(folder));
  SafetensorsFolder opened;
  if (const std::optional<std::filesystem::path> whole = FindWholeFile(folder)) {
    ABSL_ASSIGN_OR_RETURN(const auto tensors, opened.MapFile(*whole));
    for (const StoredTensor& tensor : tensors) opened.tensors_[tensor.name] = tensor;
  } else if (EntryExists(folder / kIndexName)) {
    ABSL_RETURN_IF_ERROR(opened.AddShards(folder / kIndexName));
  } else {
    return NoWeights(folder);
  }
  return opened;
}

absl::Status SafetensorsFolder::AddShards(const std::filesystem::path& index_path) {
  ABSL_ASSIGN_OR_RETURN(const ShardIndex index, ReadIndex(index_path));
  for (const auto& [shard, names] : index) {
    ABSL_ASSIGN_OR_RETURN(const auto tensors, MapFile(index_path.parent_path() / shard));
    for (const StoredTensor& tensor : tensors) {
      // Where several shards have a tensor, the index decides.
      if (names.contains(tensor.name) || !Contains(tensor.name)) tensors_[tensor.name] = tensor;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<StoredTensor>> SafetensorsFolder::MapFile(
    const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
  files_.push_back(std::move(file));
  return ParseSafetensors(files_.back().contents(), path.string());
}

const StoredTensor* SafetensorsFolder::Find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

absl::StatusOr<TensorView> SafetensorsFolder::Get(std::string_view name,
                                                  std::span<const int64_t> shape) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    return absl::NotFoundError(absl::StrCat("the checkpoint has no tensor ", name));
  }
  const StoredTensor& tensor = found->second;
  if (!std::ranges::equal(tensor.shape, shape)) {
    return absl::InvalidArgumentError(
        absl::StrCat("tensor ", name, " has shape [", absl::StrJoin(tensor.shape, ", "),
                     "], but config.json calls for [", absl::StrJoin(shape, ", "), "]"));
  }
  const void* data = tensor.bytes.data();
  if (const auto dtype = PlainType(tensor)) return TensorView{data, *dtype};
  return absl::UnimplementedError(absl::StrCat("tensor ", name, " has type ", tensor.dtype,
                                               "; only F32, F16 and BF16 are supported"));
}

std::string SafetensorsFolder::Sample() const {
  std::string sample;
  for (const auto& [name, tensor] : tensors_) {
    absl::StrAppend(&sample, name, " ", tensor.dtype, " ", absl::StrJoin(tensor.shape, ","), ":");
    AppendSample(tensor.bytes, sample);
  }
  return sample;
}

}  // namespace baton
