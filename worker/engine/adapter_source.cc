#include "worker/engine/adapter_source.h"

#include <string_view>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/adapter_name.h"
#include "worker/checkpoint/files.h"
#include "worker/engine/option_checks.h"

namespace baton {
namespace {

namespace fs = std::filesystem;

bool IsInside(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_normal().lexically_relative(folder.lexically_normal());
  return !relative.empty() && *relative.begin() != "..";
}

}  // namespace

absl::StatusOr<NamedAdapters> LoadListedAdapters(const EngineOptions& options,
                                                 const AdapterTarget& target) {
  if (!options.lora_dir.empty()) {
    ABSL_RETURN_IF_ERROR(RequireFolder(options.lora_dir)).SetPrepend() << "--lora-dir: ";
  }
  NamedAdapters adapters;
  for (const std::string& module : options.lora_modules) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(module, absl::MaxSplits('=', 1));
    const auto& [name, folder] = parts;
    const std::string what = absl::StrCat("--lora-modules ", module, ": ");
    if (folder.empty()) return absl::InvalidArgumentError(what + "expected NAME=FOLDER");
    ABSL_RETURN_IF_ERROR(CheckAdapterName(name)).SetPrepend() << what;
    if (adapters.contains(name) || name == ServedName(options)) {
      return absl::InvalidArgumentError(what + "the model or another adapter has that name");
    }
    ABSL_ASSIGN_OR_RETURN(adapters[name].adapter, LoadAdapter(folder, target),
                          _.SetPrepend() << what);
  }
  return adapters;
}

absl::StatusOr<std::shared_ptr<const Adapter>> AdapterSource::Load(const std::string& path) const {
  if (folder.empty()) {
    return absl::FailedPreconditionError("adapters can be loaded only if there is a --lora-dir");
  }
  std::error_code error;
  const fs::path root = fs::absolute(folder, error);
  // By its spelling first, so that the answer tells nothing of what lies outside.
  if (path.find('\0') == std::string::npos && IsInside(root / path, root)) {
    const fs::path real = fs::canonical((root / path).lexically_normal(), error);
    if (error) return absl::NotFoundError(absl::StrCat("--lora-dir has no \"", path, "\""));
    if (IsInside(real, fs::canonical(root, error))) return LoadAdapter(real, target);
  }
  return absl::InvalidArgumentError("the path leads out of --lora-dir");
}

}  // namespace baton
