// From a GGUF model's metadata to the config.json that it was converted from. Safe from any thread.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/gguf/model.h"

namespace baton {

// Llama 3's RoPE scaling: a divisor for each frequency. It becomes part of the config.
inline constexpr std::string_view kGgufRopeDivisors = "rope_freqs.weight";
// Likewise LongRoPE's two sets.
inline constexpr std::string_view kGgufShortRopeDivisors = "rope_factors_short.weight";
inline constexpr std::string_view kGgufLongRopeDivisors = "rope_factors_long.weight";

// Refuses by name any key of the model's architecture that is switched on and that the config has
// no place for, since it would change what the model computes.
absl::StatusOr<Config> MakeGgufConfig(const GgufModel& model);

}  // namespace baton
