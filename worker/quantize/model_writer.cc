#include "worker/quantize/model_writer.h"

#include <sys/mman.h>
#include <unistd.h>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/float16.h"
#include "worker/checkpoint/importers/module_tensors.h"

namespace baton {

absl::Status ModelWriter::AddBytes(const Module& module, StoredTensor tensor) {
  tensor.name = absl::StrCat(module.name, ".", tensor.name);
  tally_.bytes += std::ssize(tensor.bytes);
  return shards_.Add(tensor);
}

absl::Status ModelWriter::EndModule(const Module& module, const Energy& errors) {
  replaced_.insert(module.tensor);
  ReleasePages(*module.tensor);
  tally_.num_weights += module.size();
  tally_.source_bytes += module.size() * static_cast<int64_t>(SizeOf(module.part.dtype));
  tally_.weighted_errors.weights += errors.weights * static_cast<double>(module.size());
  tally_.weighted_errors.outputs += errors.outputs * static_cast<double>(module.size());
  return Check();
}

absl::Status ModelWriter::Rewrite(const StoredTensor& tensor,
                                  absl::FunctionRef<float(int64_t, float)> edit) {
  const DType dtype = PlainType(tensor).value_or(DType::kF32);
  std::string bytes(tensor.bytes);
  for (int64_t i = 0; i * SizeOf(dtype) < bytes.size(); ++i) {
    StoreElement(bytes.data(), dtype, i, edit(i, LoadElement(bytes.data(), dtype, i)));
  }
  const StoredTensor edited = {tensor.name, tensor.dtype, tensor.shape, bytes};
  ABSL_RETURN_IF_ERROR(CheckFinite(edited)) << "AWQ's scales overflow its type; use --method rtn";
  replaced_.insert(&tensor);
  return shards_.Add(edited);
}

absl::Status ModelWriter::Finish() {
  for (const auto& [name, tensor] : source_.tensors()) {
    if (replaced_.contains(&tensor)) continue;
    ABSL_RETURN_IF_ERROR(shards_.Add(tensor));
    ReleasePages(tensor);
    ABSL_RETURN_IF_ERROR(Check());
  }
  return shards_.Finish();
}

void ReleasePages(const StoredTensor& tensor) {
  const size_t into_page = reinterpret_cast<uintptr_t>(tensor.bytes.data()) % getpagesize();
  madvise(const_cast<char*>(tensor.bytes.data()) - into_page, into_page + tensor.bytes.size(),
          MADV_DONTNEED);
}

}  // namespace baton
