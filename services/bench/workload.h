// The requests of a load run, as a function of its options alone. Safe from any thread.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "services/bench/load_generator.h"

namespace baton {

// The tokens that one hash id of a trace stands for.
inline constexpr int32_t kTraceBlockTokens = 512;

// A request without its prompt, which is made when it is sent: a trace's would fill the memory.
struct PlannedRequest {
  // From the start of the run.
  double arrival_seconds = 0;
  int32_t input_len = 0;
  int32_t output_len = 0;
  // Not negative. Seeds the sampling, and the prompt if there are no `block_seeds`.
  int64_t seed = 0;
  // From a trace: one per kTraceBlockTokens of the prompt.
  std::vector<int64_t> block_seeds;
};

// Both lists are in order of arrival.
struct Workload {
  std::vector<PlannedRequest> warmups;
  std::vector<PlannedRequest> measured;
};

// Checks the options and reads the trace.
absl::StatusOr<Workload> PlanWorkload(const LoadOptions& options);

std::vector<int32_t> MakePrompt(const PlannedRequest& request, int32_t vocab_size);

}  // namespace baton
