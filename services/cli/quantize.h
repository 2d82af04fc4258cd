// `baton quantize`: writes a quantized copy of a model. Runs on the main thread.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "services/cli/commands.h"

namespace baton {

// A field is the flag of the same name.
struct QuantizeCommand {
  ModelOptions model;
  std::string out;
  // One of QuantizeMethodNames.
  std::string method;
  // A file.
  std::string text;
  std::optional<int> num_samples;
  std::optional<int> ctx_size;
  std::optional<int> group_size;
  // One of ScaleRuleNames, or empty.
  std::string scale_rule;
  std::optional<double> damping;
  double max_shard_size = 5;  // In GB.
  bool overwrite = false;
  bool json = false;
};

std::vector<std::string> QuantizeMethodNames();
std::vector<std::string> ScaleRuleNames();

absl::Status Run(const QuantizeCommand& command);

}  // namespace baton
