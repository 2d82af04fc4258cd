#include "worker/checkpoint/importers/module_tensors.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <thread>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/float16.h"
#include "kernels/formats/small_float.h"
#include "kernels/tensor.h"

namespace baton {
namespace {

// Activations are rounded by their own largest value, if at all, and the KV cache has a scale of 1.
constexpr std::string_view kHarmlessSuffixes[] = {"bias",
                                                  "input_scale",
                                                  "input_zero_point",
                                                  "input_global_scale",
                                                  "activation_scale",
                                                  "k_scale",
                                                  "v_scale",
                                                  "k_bias",
                                                  "v_bias",
                                                  "output_scale"};

constexpr size_t kScanBytesPerThread = size_t{2} << 20;
constexpr size_t kMaxScanThreads = 8;

TensorShape WithoutOnes(TensorShape shape) {
  std::erase(shape, 1);
  return shape;
}

// Tests eight bytes at a time, for an element whose masked bits are zero once they are inverted.
bool HasBits(std::string_view bytes, int element_bytes, uint32_t mask) {
  const int element_bits = 8 * element_bytes;
  const uint64_t lowest = ~uint64_t{0} / ((uint64_t{1} << element_bits) - 1);
  uint64_t borrows = 0;
  const auto test = [&](const char* from, size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, from, size);
    const uint64_t missing = ~word & (lowest * mask);
    borrows |= (missing - lowest) & ~missing;
  };
  const size_t whole = bytes.size() / 8 * 8;
  for (size_t i = 0; i < whole; i += 8) test(bytes.data() + i, 8);
  test(bytes.data() + whole, bytes.size() - whole);
  return (borrows & (lowest << (element_bits - 1))) != 0;
}

}  // namespace

const StoredTensor* ModuleTensors::Find(std::string_view suffix) const {
  return files_.Find(absl::StrCat(module_.name, ".", suffix));
}

absl::StatusOr<const StoredTensor*> ModuleTensors::Take(
    std::string_view suffix, std::initializer_list<std::string_view> dtypes,
    const TensorShape& shape) {
  const StoredTensor* tensor = Find(suffix);
  if (tensor == nullptr) {
    return absl::NotFoundError(
        absl::StrCat("the checkpoint has no tensor ", module_.name, ".", suffix));
  }
  if (std::ranges::find(dtypes, tensor->dtype) == dtypes.end()) {
    return Invalid(suffix,
                   absl::StrCat("has type ", tensor->dtype, ", but the configuration calls for ",
                                absl::StrJoin(dtypes, " or ")));
  }
  if (WithoutOnes(tensor->shape) != WithoutOnes(shape)) {
    return Invalid(suffix, absl::StrCat("has shape [", absl::StrJoin(tensor->shape, ", "),
                                        "], but the configuration calls for [",
                                        absl::StrJoin(shape, ", "), "]"));
  }
  Skip(suffix);
  return tensor;
}

absl::StatusOr<std::vector<int64_t>> ModuleTensors::TakeIntegers(std::string_view suffix,
                                                                 int count) {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* tensor, Take(suffix, {"I32", "I64"}, {count}));
  const auto read = [&]<typename T>(T) {
    std::vector<T> stored(count);
    std::memcpy(stored.data(), tensor->bytes.data(), tensor->bytes.size());
    return std::vector<int64_t>(stored.begin(), stored.end());
  };
  return tensor->dtype == "I32" ? read(int32_t{}) : read(int64_t{});
}

absl::StatusOr<float> ModuleTensors::TakeGlobalScale(std::string_view suffix) {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* tensor, Take(suffix, {"F32", "F16", "BF16"}, {1}));
  const float scale = LoadElement(tensor->bytes.data(), *PlainType(*tensor), 0);
  if (!std::isfinite(scale) || scale < 0) {
    return Invalid(suffix, absl::StrCat("is ", scale, ", which cannot be a scale"));
  }
  return scale;
}

absl::StatusOr<std::vector<int32_t>> ModuleTensors::TakeColumnOrder(std::string_view suffix,
                                                                    int group_size) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> groups, TakeIntegers(suffix, cols_));
  const int size = group_size == 0 ? cols_ : group_size;
  const int num_groups = CeilDiv(cols_, size);
  std::vector<int32_t> order(cols_);
  std::vector<int> counts(num_groups);
  for (int col = 0; col < cols_; ++col) {
    const int64_t group = groups[col];
    if (group < 0 || group >= num_groups) {
      return Invalid(suffix, absl::StrCat("puts column ", col, " in group ", group,
                                          ", but the groups are 0 to ", num_groups - 1));
    }
    // No group being too large, none is too small.
    const int64_t capacity = std::min<int64_t>(size, cols_ - group * size);
    if (counts[group] == capacity) {
      return Invalid(suffix,
                     absl::StrCat("puts more than ", capacity, " columns in group ", group));
    }
    order[group * size + counts[group]++] = col;
  }
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

absl::Status ModuleTensors::CheckNothingIsLeft() const {
  const std::string prefix = absl::StrCat(module_.name, ".");
  const auto& tensors = files_.tensors();
  for (auto entry = tensors.lower_bound(prefix);
       entry != tensors.end() && entry->first.starts_with(prefix); ++entry) {
    const std::string_view suffix = std::string_view(entry->first).substr(prefix.size());
    if (std::ranges::count(taken_, suffix) + std::ranges::count(kHarmlessSuffixes, suffix) == 0) {
      return absl::UnimplementedError(absl::StrCat(
          "tensor ", entry->first, " is not supported, and ignoring it could change the output"));
    }
  }
  return absl::OkStatus();
}

absl::Status ModuleTensors::Invalid(std::string_view suffix, std::string_view problem) const {
  return absl::InvalidArgumentError(
      absl::StrCat("tensor ", module_.name, ".", suffix, " ", problem));
}

bool AnyElementHasBits(const StoredTensor& tensor, int element_bytes, uint32_t mask) {
  const std::string_view bytes = tensor.bytes;
  const size_t num_pieces = CeilDiv(bytes.size(), kScanBytesPerThread);
  std::atomic<size_t> next_piece = 0;
  std::atomic<bool> found = false;
  const auto scan = [&] {
    for (size_t piece = next_piece++; piece < num_pieces; piece = next_piece++) {
      const std::string_view some = bytes.substr(piece * kScanBytesPerThread, kScanBytesPerThread);
      if (HasBits(some, element_bytes, mask)) found = true;
    }
  };
  {
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < std::min(num_pieces, kMaxScanThreads)) helpers.emplace_back(scan);
    scan();
  }
  return found;
}

absl::Status CheckFinite(const StoredTensor& tensor) {
  struct NotFinite {
    std::string_view dtype;
    int element_bytes;
    uint32_t mask;
  };
  static constexpr NotFinite kPatterns[] = {
      {"F32", 4, 0x7F800000},   {"F16", 2, 0x7C00}, {"BF16", 2, 0x7F80}, {"F8_E4M3", 1, 0x7F},
      {"F8_E8M0", 1, kE8M0Nan}, {"U8", 1, kE8M0Nan}};  // The older way to store E8M0.
  for (const auto& [dtype, element_bytes, mask] : kPatterns) {
    if (dtype == tensor.dtype && AnyElementHasBits(tensor, element_bytes, mask)) {
      return absl::InvalidArgumentError(
          absl::StrCat("tensor ", tensor.name, " holds NaN or infinity"));
    }
  }
  return absl::OkStatus();
}

}  // namespace baton
