// The value of --speculative-config: a JSON object, with vLLM's keys. Safe from any thread.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace baton {

// What the operator asked for, with the defaults filled in.
struct SpeculativeOptions {
  int num_speculative_tokens = 0;  // 0 is off.
  // The draft model's name, folder or file. Empty is n-gram lookup.
  std::string model;
  std::string revision;
  int prompt_lookup_min = 0;
  int prompt_lookup_max = 0;
  std::optional<int> disable_by_batch_size;
};

// An empty text turns speculation off. An error names the flag and the key at fault.
absl::StatusOr<SpeculativeOptions> ParseSpeculativeConfig(std::string_view text);

}  // namespace baton
