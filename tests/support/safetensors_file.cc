#include "tests/support/safetensors_file.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/float16.h"

namespace baton {
namespace {

std::string_view StoredName(DType dtype) {
  if (dtype == DType::kF32) return "F32";
  return dtype == DType::kF16 ? "F16" : "BF16";
}

}  // namespace

std::string RawSafetensorsFile(std::string_view header, std::string_view data) {
  const uint64_t header_bytes = header.size();
  std::string length(sizeof(header_bytes), '\0');
  std::memcpy(length.data(), &header_bytes, sizeof(header_bytes));
  return absl::StrCat(length, header, data);
}

std::string SafetensorsFile(const std::vector<TestTensor>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const TestTensor& tensor : tensors) {
    int64_t count = 1;
    for (const int64_t extent : tensor.shape) count *= extent;
    const size_t begin = data.size();
    data.resize(begin + count * SizeOf(tensor.dtype));
    for (int64_t i = 0; i < count; ++i) StoreElement(&data[begin], tensor.dtype, i, tensor.value);
    absl::StrAppendFormat(&header, R"(,"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
                          tensor.name, StoredName(tensor.dtype), absl::StrJoin(tensor.shape, ","),
                          begin, data.size());
  }
  return RawSafetensorsFile(header + "}", data);
}

}  // namespace baton
