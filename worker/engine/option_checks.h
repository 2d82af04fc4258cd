// Checks an engine's options against its model, and chooses those that are unset. Errors name the
// flag. Safe from any thread.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/tensor.h"
#include "worker/engine/engine_options.h"
#include "worker/model/decoder.h"
#include "worker/model/model_spec.h"

namespace baton {

absl::Status CheckThreads(const EngineOptions& options);
absl::Status CheckOptions(const EngineOptions& options, const ModelSpec& spec);

// Before memory has had its say about max_model_len.
absl::StatusOr<DecoderLimits> ChooseLimits(const EngineOptions& options, const ModelSpec& spec,
                                           bool is_host);
absl::StatusOr<DType> ChooseDType(const EngineOptions& options, const ModelSpec& spec,
                                  bool is_host);
std::string ServedName(const EngineOptions& options);

}  // namespace baton
