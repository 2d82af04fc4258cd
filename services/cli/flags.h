// Reads the command line and the BATON_<FLAG> variables. Call it before any thread starts.
#pragma once

#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "services/cli/commands.h"
#include "services/cli/perplexity.h"
#include "services/cli/quantize.h"
#include "services/log/log_output.h"

namespace baton {

// The answer to --help or --version.
struct PrintCommand {
  std::string text;
};

struct Invocation {
  std::variant<PrintCommand, ServeCommand, RouterCommand, WorkerCommand, StatusCommand,
               DrainCommand, ChatCommand, PullCommand, TokenizeCommand, PerplexityCommand,
               QuantizeCommand, BenchCommand>
      command;
  LogOptions log;
  bool disable_log_requests = false;
};

// The command line wins over the environment. An error names the flag or variable at fault.
absl::StatusOr<Invocation> ParseInvocation(int argc, const char* const* argv);

}  // namespace baton
