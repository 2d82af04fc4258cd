// `baton perplexity`: how well a model predicts a text. Runs on the main thread.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "services/cli/commands.h"

namespace baton {

// A field is the flag of the same name.
struct PerplexityCommand {
  ModelOptions model;
  // A file.
  std::string text;
  // Unset is 512, or all that the model or the text has if that is less.
  std::optional<int> ctx_size;
  // Unset is all that the text has.
  std::optional<int> chunks;
  // A model to compare with, named as MODEL is.
  std::string reference;
  bool json = false;
};

absl::Status Run(const PerplexityCommand& command);

}  // namespace baton
