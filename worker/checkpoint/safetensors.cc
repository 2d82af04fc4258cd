#include "worker/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/json.h"

namespace baton {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

// The format's own limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

// Nothing for a type that is packed, or newer than this table.
std::optional<int64_t> ElementBytes(std::string_view dtype) {
  static constexpr std::pair<std::string_view, int64_t> kSizes[] = {
      {"BOOL", 1}, {"F8_E8M0", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1},
      {"U16", 2},  {"I16", 2},     {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},
      {"F32", 4},  {"U64", 8},     {"I64", 8}, {"F64", 8}};
  for (const auto& [name, bytes] : kSizes) {
    if (name == dtype) return bytes;
  }
  return std::nullopt;
}

absl::Status Malformed(std::string_view what, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(what, " ", problem));
}

absl::StatusOr<std::vector<int64_t>> ReadCounts(const Json& entry, std::string_view key,
                                                std::string_view what) {
  const std::string field = absl::StrCat(what, ": ", key);
  const Json* list = FindMember(entry, key);
  if (list == nullptr || !list->is_array()) return Malformed(field, "must be a list");
  std::vector<int64_t> counts;
  for (const Json& item : *list) {
    ABSL_ASSIGN_OR_RETURN(const int64_t count, JsonAs<int64_t>(item, field));
    if (count < 0) return Malformed(field, "must not be negative");
    counts.push_back(count);
  }
  return counts;
}

bool SizeMatchesShape(const StoredTensor& tensor) {
  const std::optional<int64_t> element_bytes = ElementBytes(tensor.dtype);
  if (!element_bytes.has_value()) return true;  // Nothing reads such a tensor.
  int64_t bytes = *element_bytes;
  for (const int64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return false;
  }
  return std::cmp_equal(bytes, tensor.bytes.size());
}

absl::StatusOr<StoredTensor> ParseEntry(const std::string& name, const Json& entry,
                                        std::string_view data, std::string_view file) {
  const std::string what = absl::StrCat(file, ": tensor ", name);
  const Json* dtype = FindMember(entry, "dtype");
  if (dtype == nullptr || !dtype->is_string()) return Malformed(what, "has no dtype");
  StoredTensor tensor = {.name = name, .dtype = dtype->get<std::string>()};
  ABSL_ASSIGN_OR_RETURN(tensor.shape, ReadCounts(entry, "shape", what));

  ABSL_ASSIGN_OR_RETURN(const auto offsets, ReadCounts(entry, "data_offsets", what));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return Malformed(what, "must have data_offsets of the form [begin, end]");
  }
  if (std::cmp_greater(offsets[1], data.size())) {
    return Malformed(file, absl::StrCat("is truncated: tensor ", name, " ends at byte ", offsets[1],
                                        " of the data, which has ", data.size()));
  }
  tensor.bytes = data.substr(offsets[0], offsets[1] - offsets[0]);
  if (!SizeMatchesShape(tensor)) {
    return Malformed(
        what, absl::StrCat("has ", tensor.bytes.size(), " bytes, which is not ", tensor.dtype, " [",
                           absl::StrJoin(tensor.shape, ", "), "]"));
  }
  return tensor;
}

// The format has no padding, so a gap or a tail means a damaged file, such as a download that was
// resumed at the wrong place.
absl::Status CheckTiling(std::vector<StoredTensor>& tensors, std::string_view data,
                         std::string_view what) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.bytes.data(), tensor.bytes.size());
  });
  size_t covered = 0;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.bytes.data() != data.data() + covered) {
      return Malformed(what, absl::StrCat("has a gap or an overlap before tensor ", tensor.name));
    }
    covered += tensor.bytes.size();
  }
  if (covered != data.size()) {
    return Malformed(what,
                     absl::StrCat("has ", data.size() - covered, " bytes after its last tensor"));
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<DType> PlainType(const StoredTensor& tensor) {
  if (tensor.dtype == "F32") return DType::kF32;
  if (tensor.dtype == "F16") return DType::kF16;
  if (tensor.dtype == "BF16") return DType::kBF16;
  return std::nullopt;
}

absl::StatusOr<std::vector<StoredTensor>> ParseSafetensors(std::string_view contents,
                                                           std::string_view what) {
  uint64_t header_bytes = 0;
  if (contents.size() < sizeof(header_bytes)) {
    return Malformed(what, absl::StrCat("is truncated: it has only ", contents.size(), " bytes"));
  }
  std::memcpy(&header_bytes, contents.data(), sizeof(header_bytes));
  contents.remove_prefix(sizeof(header_bytes));
  if (header_bytes == 0 || header_bytes > kMaxHeaderBytes) {
    return Malformed(what, "is not a safetensors file");
  }
  if (header_bytes > contents.size()) return Malformed(what, "is truncated inside its header");

  ABSL_ASSIGN_OR_RETURN(const Json header, ParseJson(contents.substr(0, header_bytes),
                                                     absl::StrCat("the header of ", what)));
  if (!header.is_object()) return Malformed(what, "has a header that is not a JSON object");
  const std::string_view data = contents.substr(header_bytes);
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    ABSL_ASSIGN_OR_RETURN(tensors.emplace_back(), ParseEntry(name, entry, data, what));
  }
  ABSL_RETURN_IF_ERROR(CheckTiling(tensors, data, what));
  return tensors;
}

}  // namespace baton
