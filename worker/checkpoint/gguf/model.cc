#include "worker/checkpoint/gguf/model.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/float16.h"

namespace baton {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxParts = 99999;

// Where a file stands among the parts. A file that is whole is part 0 of 1.
struct Place {
  int index = 0;
  int count = 1;

  friend bool operator==(const Place&, const Place&) = default;

  std::string Suffix() const { return absl::StrFormat("-%05d-of-%05d.gguf", index + 1, count); }
};

absl::StatusOr<Place> ReadPlace(const GgufFile& file) {
  ABSL_ASSIGN_OR_RETURN(const int32_t count, file.metadata().Get<int32_t>("split.count", 1));
  // Parts that were merged again leave a count of 0.
  if (count == 0 || count == 1) return Place();
  ABSL_ASSIGN_OR_RETURN(const int32_t index, file.metadata().Get<int32_t>("split.no"));
  if (index < 0 || index >= count || count > kMaxParts) {
    return file.metadata().Invalid(
        "split.no", absl::StrCat("(", index, ") does not go with split.count (", count, ")"));
  }
  return Place{index, count};
}

// Part `index` of the model that `file` is a part of.
absl::StatusOr<GgufFile> OpenSibling(const GgufFile& file, Place place, int index) {
  std::string_view stem = file.name();
  if (!stem.ends_with(place.Suffix())) {
    return absl::InvalidArgumentError(
        absl::StrCat(file.name(), " is part ", place.index + 1, " of ", place.count,
                     ", so its name must end with ", place.Suffix(), " for the rest to be found"));
  }
  stem.remove_suffix(place.Suffix().size());
  const Place wanted = {index, place.count};
  ABSL_ASSIGN_OR_RETURN(GgufFile sibling, GgufFile::Open(absl::StrCat(stem, wanted.Suffix())));
  ABSL_ASSIGN_OR_RETURN(const Place found, ReadPlace(sibling));
  if (found == wanted) return sibling;
  return absl::InvalidArgumentError(
      absl::StrCat(sibling.name(), " holds part ", found.index + 1, " of ", found.count));
}

absl::StatusOr<GgufTensor> CheckTensor(const GgufFile& file, const GgufRecord& record) {
  const auto invalid = [&](const auto&... problem) {
    return absl::InvalidArgumentError(
        absl::StrCat(file.name(), ": tensor ", record.name, " ", problem...));
  };
  GgufTensor tensor = {.name = record.name, .type = FindGgmlType(record.type)};
  if (tensor.type == nullptr) {
    return absl::UnimplementedError(
        absl::StrCat(file.name(), ": tensor ", record.name, " has type ", GgmlTypeName(record.type),
                     ", which is not supported; Baton reads ", SupportedGgmlTypes()));
  }
  const auto is_sane = [](uint64_t extent) { return extent >= 1 && extent <= kMaxConfigSize; };
  if (record.shape.empty() || !std::ranges::all_of(record.shape, is_sane)) {
    return invalid("has the impossible shape [", absl::StrJoin(record.shape, ", "), "]");
  }
  tensor.shape.assign(record.shape.begin(), record.shape.end());
  if (tensor.shape.back() % tensor.type->block_size != 0) {
    return invalid("has rows of ", tensor.shape.back(), " values, but a block of ",
                   tensor.type->name, " holds ", tensor.type->block_size);
  }
  if (record.offset % file.alignment() != 0) {
    return invalid("has the offset ", record.offset, ", which is no multiple of ",
                   file.alignment());
  }
  uint64_t size = tensor.type->RowBytes(tensor.shape.back());
  bool overflows = false;
  for (size_t i = 0; i + 1 < record.shape.size(); ++i) {
    overflows = __builtin_mul_overflow(size, record.shape[i], &size) || overflows;
  }
  const std::string_view data = file.data();
  if (overflows || record.offset > data.size() || size > data.size() - record.offset) {
    return invalid("runs past the end of the file, which is cut short or damaged");
  }
  tensor.bytes = data.substr(record.offset, size);
  return tensor;
}

}  // namespace

absl::StatusOr<GgufFile> OpenGgufMetadata(const fs::path& path) {
  ABSL_ASSIGN_OR_RETURN(GgufFile file, GgufFile::Open(path));
  ABSL_ASSIGN_OR_RETURN(const Place place, ReadPlace(file));
  if (place.index == 0) return file;
  return OpenSibling(file, place, 0);
}

absl::StatusOr<GgufModel> GgufModel::Open(const fs::path& path) {
  GgufModel model;
  ABSL_ASSIGN_OR_RETURN(GgufFile first, OpenGgufMetadata(path));
  ABSL_ASSIGN_OR_RETURN(const Place place, ReadPlace(first));
  ABSL_RETURN_IF_ERROR(model.AddPart(std::move(first)));
  if (place.count == 1) return model;

  for (int index = 1; index < place.count; ++index) {
    ABSL_ASSIGN_OR_RETURN(GgufFile part, OpenSibling(model.first_part(), place, index));
    ABSL_RETURN_IF_ERROR(model.AddPart(std::move(part)));
  }
  constexpr std::string_view kKey = "split.tensors.count";
  const Config& metadata = model.first_part().metadata();
  const int64_t found = std::ssize(model.tensors_);
  ABSL_ASSIGN_OR_RETURN(const int64_t expected, metadata.Get<int64_t>(kKey, found));
  if (found == expected) return model;
  return metadata.Invalid(kKey, absl::StrCat("is ", expected, ", but the parts hold ", found));
}

absl::Status GgufModel::AddPart(GgufFile part) {
  const GgufFile& file = parts_.emplace_back(std::move(part));
  std::vector<const GgufTensor*> added;
  for (const GgufRecord& record : file.records()) {
    ABSL_ASSIGN_OR_RETURN(GgufTensor tensor, CheckTensor(file, record));
    const auto [entry, is_new] = tensors_.emplace(record.name, std::move(tensor));
    if (!is_new) {
      return absl::InvalidArgumentError(
          absl::StrCat(file.name(), ": tensor ", record.name, " appears twice"));
    }
    added.push_back(&entry->second);
  }
  std::ranges::stable_sort(added, {},
                           [](const GgufTensor* tensor) { return tensor->bytes.data(); });
  for (size_t i = 1; i < added.size(); ++i) {
    if (added[i - 1]->bytes.end() <= added[i]->bytes.begin()) continue;
    return absl::InvalidArgumentError(absl::StrCat(file.name(), ": tensor ", added[i - 1]->name,
                                                   " overlaps tensor ", added[i]->name));
  }
  return absl::OkStatus();
}

const GgufTensor* GgufModel::Find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

absl::StatusOr<const GgufTensor*> GgufModel::Get(std::string_view name,
                                                 const std::vector<int64_t>& shape) const {
  const GgufTensor* tensor = Find(name);
  if (tensor == nullptr) {
    return absl::NotFoundError(absl::StrCat(first_part().name(), " has no tensor ", name));
  }
  if (tensor->shape == shape) return tensor;
  return absl::InvalidArgumentError(absl::StrCat(
      first_part().name(), ": tensor ", name, " has shape [", absl::StrJoin(tensor->shape, ", "),
      "], but the metadata calls for [", absl::StrJoin(shape, ", "), "]"));
}

absl::StatusOr<std::vector<float>> GgufModel::GetVector(std::string_view name, int size) const {
  ABSL_ASSIGN_OR_RETURN(const GgufTensor* tensor, Get(name, {size}));
  if (!tensor->type->plain.has_value()) {
    return absl::UnimplementedError(absl::StrCat(first_part().name(), ": tensor ", name,
                                                 " has type ", tensor->type->name,
                                                 ", but a vector must be F32, F16 or BF16"));
  }
  std::vector<float> values(size);
  for (int i = 0; i < size; ++i) {
    values[i] = LoadElement(tensor->bytes.data(), *tensor->type->plain, i);
  }
  return values;
}

}  // namespace baton
