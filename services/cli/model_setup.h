// From what a command line says of a model to what an engine needs. For the main thread.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "services/cli/commands.h"
#include "worker/engine/engine_options.h"

namespace baton {

enum class Fetch {
  kTextFiles,  // The configuration, tokenizer and template, unless they are cached.
  kAll,        // The weights too.
  kNewest,     // All, after asking the hub whether the revision has moved.
};

// The model's folder or GGUF file. Shows the progress of a download on standard error.
absl::StatusOr<std::filesystem::path> FetchModel(const ModelSource& source, Fetch fetch);

// Fills in the folder, name and template. What is quick to check is checked before any download.
absl::StatusOr<EngineOptions> ResolveEngineOptions(const ModelOptions& options);

// The UTF-8 text of the file or pipe that a flag names, without a byte-order mark.
absl::StatusOr<std::string> ReadFlagFile(std::string_view flag, const std::string& path);

}  // namespace baton
