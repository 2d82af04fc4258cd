// The flags of each command; docs/cli.md is their manual.
#pragma once

#include "services/cli/commands.h"
#include "services/cli/flag_set.h"
#include "services/cli/perplexity.h"
#include "services/cli/quantize.h"

namespace baton {

// `serve` passes the flags of this group on to its workers.
inline constexpr char kEngineGroup[] = "Engine";

void AddFlags(FlagSet& flags, ServeCommand& command);
void AddFlags(FlagSet& flags, RouterCommand& command);
void AddFlags(FlagSet& flags, WorkerCommand& command);
void AddFlags(FlagSet& flags, StatusCommand& command);
void AddFlags(FlagSet& flags, DrainCommand& command);
void AddFlags(FlagSet& flags, ChatCommand& command);
void AddFlags(FlagSet& flags, PullCommand& command);
void AddFlags(FlagSet& flags, TokenizeCommand& command);
void AddFlags(FlagSet& flags, PerplexityCommand& command);
void AddFlags(FlagSet& flags, QuantizeCommand& command);
void AddFlags(FlagSet& flags, BenchCommand& command);

}  // namespace baton
