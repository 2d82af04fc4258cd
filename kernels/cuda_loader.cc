#include "kernels/cuda_loader.h"

#include <dlfcn.h>

#include <filesystem>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// The module lies in lib/ beside the program's folder. It stays loaded for the life of the process.
absl::StatusOr<const CudaModule*> OpenModule() {
  std::error_code error;
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", error);
  const std::filesystem::path path = program.parent_path().parent_path() / "lib/libbaton_cuda.so";
  if (!std::filesystem::exists(path, error)) {
    return absl::UnavailableError(absl::StrCat("the CUDA back end is not built (there is no ",
                                               path.string(),
                                               "); build it with BATON_CUDA=1 ./dev build"));
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* module = library == nullptr ? nullptr : dlsym(library, kCudaModuleSymbol);
  if (module == nullptr) {
    return absl::UnavailableError(absl::StrCat("cannot load the CUDA back end: ", dlerror()));
  }
  return static_cast<const CudaModule*>(module);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int device_index) {
  ABSL_ASSIGN_OR_RETURN(const CudaModule* module, OpenModule());
  return module->create_backend(device_index);
}

int CountCudaDevices() {
  const absl::StatusOr<const CudaModule*> module = OpenModule();
  return module.ok() ? (*module)->count_devices() : 0;
}

}  // namespace baton
