#include "worker/checkpoint/gguf/file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <fstream>
#include <system_error>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/tensor.h"

namespace baton {
namespace {

constexpr std::string_view kMagic = "GGUF";
constexpr int kDefaultAlignment = 32;
constexpr uint32_t kMaxRank = 4;
// Far above any real file's, so that a damaged count cannot take much memory.
constexpr uint64_t kMaxKeys = 1 << 14;
constexpr uint64_t kMaxTensors = 1 << 20;
constexpr uint64_t kMaxArraySize = 1 << 24;
constexpr size_t kMaxNameBytes = 1024;

// The types of metadata, by their numbers in the file.
enum ValueType : uint32_t {
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kFloat32,
  kBool,
  kString,
  kArray,
  kUint64,
  kInt64,
  kFloat64,
};
// For a string or an array, the least that it takes.
constexpr std::array<size_t, 13> kValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

// Reads from the front of a file. Past the end it gives zeros and remembers, so that a caller may
// read several fields and ask once.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  bool overran() const { return overran_; }
  std::string_view rest() const { return rest_; }

  std::string_view Take(uint64_t size) {
    overran_ = overran_ || size > rest_.size();
    if (overran_) return {};
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <typename T>
  T Read() {
    T value = 0;
    const std::string_view bytes = Take(sizeof(T));
    if (!bytes.empty()) std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string_view ReadString() { return Take(Read<uint64_t>()); }

  // Any type but an array.
  Json ReadValue(uint32_t type) {
    switch (type) {
      case kUint8:
        return Read<uint8_t>();
      case kInt8:
        return Read<int8_t>();
      case kUint16:
        return Read<uint16_t>();
      case kInt16:
        return Read<int16_t>();
      case kUint32:
        return Read<uint32_t>();
      case kInt32:
        return Read<int32_t>();
      case kFloat32:
        return Read<float>();
      case kBool:
        return Read<uint8_t>() != 0;
      case kUint64:
        return Read<uint64_t>();
      case kInt64:
        return Read<int64_t>();
      case kFloat64:
        return Read<double>();
      default:
        return std::string(ReadString());
    }
  }

 private:
  std::string_view rest_;
  bool overran_ = false;
};

absl::Status EndsInside(std::string_view what) {
  return absl::InvalidArgumentError(
      absl::StrCat("the file ends inside ", what, "; it is cut short or damaged"));
}

// Names go into messages, and garbage in one is the usual first sign of a wrong count.
absl::StatusOr<std::string_view> ReadName(Cursor& cursor, std::string_view what) {
  const std::string_view name = cursor.ReadString();
  if (cursor.overran()) return EndsInside(what);
  if (name.empty() || name.size() > kMaxNameBytes ||
      std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return absl::InvalidArgumentError(
        absl::StrCat(what, " has the damaged name \"", absl::CHexEscape(name.substr(0, 64)), "\""));
  }
  return name;
}

struct Counts {
  uint64_t tensors = 0;
  uint64_t keys = 0;
};

absl::StatusOr<Counts> ReadCounts(Cursor& cursor) {
  if (cursor.Take(kMagic.size()) != kMagic) {
    return absl::InvalidArgumentError("this is not a GGUF file: it does not start with \"GGUF\"");
  }
  const auto version = cursor.Read<uint32_t>();
  const Counts counts = {.tensors = cursor.Read<uint64_t>(), .keys = cursor.Read<uint64_t>()};
  if (cursor.overran()) return EndsInside("its header");
  if (version != 0 && version % (1 << 24) == 0) {
    return absl::UnimplementedError("the file is big-endian, which is not supported");
  }
  if (version != 2 && version != 3) {
    return absl::UnimplementedError(
        absl::StrCat("GGUF version ", version, " is not supported; Baton reads 2 and 3"));
  }
  if (counts.tensors > kMaxTensors || counts.keys > kMaxKeys) {
    return absl::InvalidArgumentError(absl::StrCat("the header is damaged: it counts ",
                                                   counts.tensors, " tensors and ", counts.keys,
                                                   " metadata keys"));
  }
  return counts;
}

absl::StatusOr<uint32_t> ReadType(Cursor& cursor, std::string_view key) {
  const auto type = cursor.Read<uint32_t>();
  if (type < kValueBytes.size()) return type;
  return absl::InvalidArgumentError(absl::StrCat(key, " has the unknown type ", type));
}

absl::StatusOr<GgufFile::Array> ReadArray(Cursor& cursor, std::string_view key) {
  ABSL_ASSIGN_OR_RETURN(const uint32_t type, ReadType(cursor, key));
  if (type == kArray) return absl::UnimplementedError(absl::StrCat(key, " is an array of arrays"));
  const auto size = cursor.Read<uint64_t>();
  const std::string_view start = cursor.rest();
  if (size > start.size() / kValueBytes[type]) return EndsInside(key);
  if (size > kMaxArraySize) {
    return absl::InvalidArgumentError(absl::StrCat(key, " has too many elements: ", size));
  }
  if (type == kString) {
    for (uint64_t i = 0; i < size; ++i) cursor.ReadString();
  } else {
    cursor.Take(size * kValueBytes[type]);
  }
  return GgufFile::Array{type, size, start.substr(0, start.size() - cursor.rest().size())};
}

absl::StatusOr<Json> ReadMetadata(Cursor& cursor, uint64_t count, GgufFile::Arrays& arrays) {
  Json::object_t values;
  values.reserve(count);
  absl::flat_hash_set<std::string_view> keys;
  for (uint64_t i = 0; i < count; ++i) {
    ABSL_ASSIGN_OR_RETURN(const std::string_view key,
                          ReadName(cursor, absl::StrCat("metadata entry ", i)));
    if (!keys.insert(key).second) {
      return absl::InvalidArgumentError(absl::StrCat(key, " appears twice"));
    }
    ABSL_ASSIGN_OR_RETURN(const uint32_t type, ReadType(cursor, key));
    if (type == kArray) {
      ABSL_ASSIGN_OR_RETURN(arrays[key], ReadArray(cursor, key));
    }
    values.emplace_back(key, type == kArray ? Json::array() : cursor.ReadValue(type));
    if (cursor.overran()) return EndsInside(key);
  }
  return Json(std::move(values));
}

absl::StatusOr<GgufRecord> ReadRecord(Cursor& cursor, uint64_t index) {
  GgufRecord record;
  ABSL_ASSIGN_OR_RETURN(record.name, ReadName(cursor, absl::StrCat("tensor record ", index)));
  const auto rank = cursor.Read<uint32_t>();
  if (rank > kMaxRank) {
    return absl::InvalidArgumentError(
        absl::StrCat("tensor ", record.name, " has ", rank, " dimensions"));
  }
  for (uint32_t i = 0; i < rank; ++i) record.shape.push_back(cursor.Read<uint64_t>());
  std::ranges::reverse(record.shape);
  record.type = cursor.Read<uint32_t>();
  record.offset = cursor.Read<uint64_t>();
  if (cursor.overran()) return EndsInside(absl::StrCat("the record of tensor ", record.name));
  return record;
}

}  // namespace

bool IsGgufPath(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(path, error);
  if (std::filesystem::is_directory(status)) return false;
  if (absl::EndsWithIgnoreCase(path.native(), ".gguf")) return true;
  if (!std::filesystem::is_regular_file(status)) return false;
  std::string start(kMagic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kMagic;
}

absl::StatusOr<GgufFile> GgufFile::Open(const std::filesystem::path& path) {
  const std::string where = absl::StrCat(path.string(), ": ");
  ABSL_ASSIGN_OR_RETURN(MappedFile mapping, MappedFile::Open(path));
  const std::string_view contents = mapping.contents();
  Cursor cursor(contents);
  ABSL_ASSIGN_OR_RETURN(const Counts counts, ReadCounts(cursor), _.SetPrepend() << where);
  Arrays arrays;
  ABSL_ASSIGN_OR_RETURN(Json values, ReadMetadata(cursor, counts.keys, arrays),
                        _.SetPrepend() << where);
  GgufFile file(path.string(), std::move(mapping),
                Config::FromObject(std::move(values), path.string()));
  file.arrays_ = std::move(arrays);
  for (uint64_t i = 0; i < counts.tensors; ++i) {
    ABSL_ASSIGN_OR_RETURN(file.records_.emplace_back(), ReadRecord(cursor, i),
                          _.SetPrepend() << where);
  }

  constexpr std::string_view kKey = "general.alignment";
  ABSL_ASSIGN_OR_RETURN(file.alignment_, file.metadata_.GetSize(kKey, kDefaultAlignment));
  if (!std::has_single_bit(file.alignment_)) {
    return file.metadata_.Invalid(kKey, "must be a power of two");
  }
  // A file without tensors need not have the padding.
  const size_t data_start = RoundUp(contents.size() - cursor.rest().size(), file.alignment_);
  file.data_ = contents.substr(std::min(data_start, contents.size()));
  return file;
}

size_t GgufFile::ArraySize(std::string_view key) const {
  const auto found = arrays_.find(key);
  return found == arrays_.end() ? 0 : found->second.size;
}

absl::StatusOr<GgufFile::Array> GgufFile::FindArray(std::string_view key, bool of_strings) const {
  if (!metadata_.Has(key)) return Array();
  const auto found = arrays_.find(key);
  if (found == arrays_.end() || (found->second.type == kString) != of_strings) {
    return metadata_.Invalid(
        key, of_strings ? "must be an array of strings" : "must be an array of numbers");
  }
  return found->second;
}

absl::StatusOr<std::vector<std::string_view>> GgufFile::GetStrings(std::string_view key) const {
  ABSL_ASSIGN_OR_RETURN(const Array array, FindArray(key, /*of_strings=*/true));
  Cursor cursor(array.bytes);
  std::vector<std::string_view> strings(array.size);
  for (std::string_view& string : strings) string = cursor.ReadString();
  return strings;
}

absl::StatusOr<std::vector<double>> GgufFile::GetNumbers(std::string_view key) const {
  ABSL_ASSIGN_OR_RETURN(const Array array, FindArray(key, /*of_strings=*/false));
  Cursor cursor(array.bytes);
  std::vector<double> numbers(array.size);
  for (double& number : numbers) {
    number = cursor.ReadValue(array.type == kBool ? kUint8 : array.type).get<double>();
  }
  return numbers;
}

}  // namespace baton
