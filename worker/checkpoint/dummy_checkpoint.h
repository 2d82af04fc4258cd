// Random weights, for --load-format dummy. Norms' gains are 1 and biases are 0.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "worker/checkpoint/checkpoint.h"

namespace baton {

// Encoded as `options.quantization` says, which is any of QuantizationNames; or else as the weights
// at `path` would be, by the configuration of a folder or by the tensors of a GGUF file.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenDummyCheckpoint(const std::filesystem::path& path,
                                                                const CheckpointOptions& options);

}  // namespace baton
