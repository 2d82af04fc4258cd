#include "kernels/cuda/nccl_library.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

#if __has_include(<nccl.h>)
#include <nccl.h>

namespace baton::cuda::nccl {
static_assert(Result::kSuccess == Result{ncclSuccess});
static_assert(Result::kInProgress == Result{ncclInProgress});
static_assert(DataType::kFloat16 == DataType{ncclFloat16});
static_assert(DataType::kFloat32 == DataType{ncclFloat32});
static_assert(DataType::kBfloat16 == DataType{ncclBfloat16});
static_assert(Reduction::kSum == Reduction{ncclSum});
static_assert(sizeof(UniqueId) == sizeof(ncclUniqueId));
static_assert(offsetof(Config, blocking) == offsetof(ncclConfig_t, blocking));
static_assert(Config().magic == ncclConfig_t(NCCL_CONFIG_INITIALIZER).magic);
}  // namespace baton::cuda::nccl
#endif

namespace baton::cuda::nccl {
namespace {

absl::StatusOr<Library> Load() {
  void* handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  const auto find = [handle]<typename Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    return function != nullptr;
  };
  Library library = {};
  if (handle != nullptr && find("ncclGetUniqueId", library.get_unique_id) &&
      find("ncclCommInitRankConfig", library.init_rank) &&
      find("ncclCommGetAsyncError", library.get_async_error) &&
      find("ncclAllReduce", library.all_reduce) && find("ncclAllGather", library.all_gather) &&
      find("ncclCommAbort", library.abort) && find("ncclCommDestroy", library.destroy) &&
      find("ncclGetErrorString", library.get_error_string) &&
      find("ncclGetLastError", library.get_last_error)) {
    return library;
  }
  return absl::UnavailableError(
      absl::StrCat("tensor parallelism on GPUs needs NCCL 2.14 or later (", dlerror(),
                   "); install it, or add its folder to LD_LIBRARY_PATH"));
}

}  // namespace

absl::StatusOr<const Library*> OpenLibrary() {
  // Never destroyed, since a thread may still be inside NCCL when the process ends.
  static const auto& library = *new absl::StatusOr<Library>(Load());
  if (!library.ok()) return library.status();
  return &*library;
}

}  // namespace baton::cuda::nccl
