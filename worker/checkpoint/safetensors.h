// The safetensors container: an 8-byte length, a JSON header, then the tensors' bytes.
// Safe from any thread.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace baton {

struct StoredTensor {
  std::string name;
  std::string dtype;  // As the format spells it, such as "BF16" or "I64".
  std::vector<int64_t> shape;
  std::string_view bytes;
};

// Nothing unless the tensor is float32, float16 or bfloat16.
std::optional<DType> PlainType(const StoredTensor& tensor);

// The tensors of a file, pointing into `contents`. They are known to lie inside it without
// overlapping, and to be as large as their shapes say. `what` names the file in errors.
absl::StatusOr<std::vector<StoredTensor>> ParseSafetensors(std::string_view contents,
                                                           std::string_view what);

}  // namespace baton
