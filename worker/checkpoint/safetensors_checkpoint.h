// A checkpoint in a folder of safetensors files, plain or quantized.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/checkpoint/checkpoint.h"

namespace baton {

// `quantization` is empty, or agrees with the folder's, or is "fp8" to quantize a plain one.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenSafetensorsCheckpoint(
    const std::filesystem::path& folder, std::string_view quantization);

}  // namespace baton
