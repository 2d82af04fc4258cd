// A checkpoint in a folder of safetensors files, plain or quantized.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/checkpoint/checkpoint.h"

namespace baton {

// `flag` is --quantization: empty, or a name that agrees with the folder, or "fp8" to quantize a
// plain one.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenSafetensorsCheckpoint(
    const std::filesystem::path& folder, std::string_view flag);

}  // namespace baton
