// Reads the command line, and then the BATON_<FLAG> variables of the flags that it left unset. Call
// it before any thread starts.
#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "services/cli/flag_set.h"

namespace baton {

struct CommandSpec {
  std::string name;
  std::string help;
  FlagSet flags;
};

struct CommandChoice {
  // Its flags have been set. Null after --help or --version.
  CommandSpec* command = nullptr;
  // The answer to those.
  std::string text;
};

// An error names the flag or variable at fault.
absl::StatusOr<CommandChoice> ParseCommandLine(std::span<const char* const> argv,
                                               std::span<CommandSpec> commands);

}  // namespace baton
