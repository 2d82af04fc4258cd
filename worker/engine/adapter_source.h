// Where a worker's adapters come from: --lora-modules and --lora-dir. Safe from any thread.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "worker/engine/engine_options.h"
#include "worker/model/adapter.h"

namespace baton {

struct NamedAdapter {
  std::shared_ptr<const Adapter> adapter;
  // As it was given at run time; empty for one of --lora-modules.
  std::string path;
};
using NamedAdapters = std::map<std::string, NamedAdapter>;

// Those of --lora-modules.
absl::StatusOr<NamedAdapters> LoadListedAdapters(const EngineOptions& options,
                                                 const AdapterTarget& target);

struct AdapterSource {
  // Refuses a path that leads out of the folder, by links too.
  absl::StatusOr<std::shared_ptr<const Adapter>> Load(const std::string& path) const;

  std::filesystem::path folder;  // --lora-dir
  AdapterTarget target;
};

}  // namespace baton
