// A GGUF model as a Checkpoint: under Hugging Face's names, and with its rows in that order.
// Safe from any thread.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/checkpoint/checkpoint.h"

namespace baton {

// Refuses a tensor that the model's architecture has no use for, since leaving it out would change
// what the model computes. `quantization` is the flag, which can only agree with the file.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenGgufCheckpoint(const std::filesystem::path& path,
                                                               std::string_view quantization);

}  // namespace baton
