// What a tensor-parallel group needs of its options, and what each rank makes of them. Safe from
// any thread.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "worker/engine/engine_options.h"

namespace baton {

// Refuses flags that contradict each other, and too few GPUs. `num_gpus` is how many are visible,
// or 0 if the CPU is to be used. It reads no file, so it can come before a download.
absl::Status CheckGroupShape(const EngineOptions& options, int num_gpus);

// Refuses a size that the model cannot be divided by, and names those that it can.
absl::Status CheckGroupSize(const EngineOptions& options);

// The options of a host's rank number `local_rank`: its GPU, or its part of `num_cores`.
EngineOptions OptionsForRank(EngineOptions options, int local_rank, int num_cores);

// What the hosts of a group must have in common, by the name that a refusal gives it. The rest
// concerns one host, or only rank 0.
absl::StatusOr<std::map<std::string, std::string>> GroupTerms(const EngineOptions& options);

}  // namespace baton
