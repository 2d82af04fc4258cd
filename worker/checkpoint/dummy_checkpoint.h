// Random weights, for --load-format dummy. Norms' gains are 1 and biases are 0.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "worker/checkpoint/checkpoint.h"

namespace baton {

// Encoded as `options.quantization` says, which is any of QuantizationNames; or else as the
// folder's configuration does.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenDummyCheckpoint(const std::filesystem::path& folder,
                                                                const CheckpointOptions& options);

}  // namespace baton
