#include "services/cli/flags.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <iterator>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "services/cli/command_flags.h"
#include "services/cli/command_line.h"
#include "services/cli/flag_set.h"
#include "services/security/key_set.h"

namespace baton {
namespace {

void AddLogFlags(FlagSet& flags, LogOptions& options) {
  flags.StartGroup("Logging");
  flags.AddChoice("--log-level", options.level, "The least that is logged to standard error",
                  {{"info", absl::LogSeverityAtLeast::kInfo},
                   {"warning", absl::LogSeverityAtLeast::kWarning},
                   {"error", absl::LogSeverityAtLeast::kError}});
  flags.AddChoice("--log-format", options.format, "json makes each line an object",
                  {{"text", LogFormat::kText}, {"json", LogFormat::kJson}});
}

// --roles also gives the number of workers.
absl::Status CountWorkers(const FlagSet& serve, ServeCommand& command) {
  if (command.roles.empty()) return absl::OkStatus();
  if (serve.WasGiven("--workers") && command.workers != std::ssize(command.roles)) {
    return absl::InvalidArgumentError(absl::StrCat("--roles names ", command.roles.size(),
                                                   " workers, but --workers is ", command.workers));
  }
  command.workers = static_cast<int>(command.roles.size());
  return absl::OkStatus();
}

void DescribeWorkers(const FlagSet& serve, const FlagSet& worker, ServeCommand& command) {
  for (const Flag& flag : serve.flags()) {
    const bool shared = flag.group == kEngineGroup || flag.name.starts_with("--log-") ||
                        flag.name == "--drain-timeout";
    if (!shared || flag.values.empty() || flag.values.back().empty()) continue;
    const size_t first = flag.kind == Flag::Kind::kPairs ? 0 : flag.values.size() - 1;
    for (size_t i = first; i < flag.values.size(); ++i) {
      command.worker_flags.push_back(absl::StrCat(flag.name, "=", flag.values[i]));
    }
  }
  for (const FlagSet* set : {&serve, &worker}) {
    for (const Flag& flag : set->flags()) {
      std::ranges::copy(flag.Variables(), std::back_inserter(command.worker_variables));
    }
  }
  // Other users of the host can reach the workers' ports, and could get round --api-key there.
  const std::string token = MakeRandomKey();
  command.listen.worker_links.key = {.flag = kWorkerTokenFlag, .values = {token}};
  command.worker_environment.push_back("BATON_WORKER_TOKEN=" + token);
}

}  // namespace

absl::StatusOr<Invocation> ParseInvocation(int argc, const char* const* argv) {
  Invocation invocation;
  ServeCommand serve;
  RouterCommand router;
  WorkerCommand worker;
  StatusCommand status;
  DrainCommand drain;
  ChatCommand chat;
  PullCommand pull;
  TokenizeCommand tokenize;
  PerplexityCommand perplexity;
  QuantizeCommand quantize;
  BenchCommand bench;
  std::vector<CommandSpec> specs;
  std::map<std::string, std::function<void()>> choosers;
  const auto add = [&](const char* name, auto& command, const char* help) {
    FlagSet& flags = specs.emplace_back(CommandSpec{name, help}).flags;
    AddFlags(flags, command);
    AddLogFlags(flags, invocation.log);
    choosers[name] = [&invocation, &command] { invocation.command = command; };
  };
  add("serve", serve, "Serve a model: a router and its worker processes");
  add("router", router, "Serve the API, in front of workers that run elsewhere");
  add("worker", worker, "Run a model for routers");
  add("status", status, "Show the workers of a running router");
  add("drain", drain, "Move a worker's requests to others, and stop it");
  add("chat", chat, "Talk to a running server");
  add("pull", pull, "Download a model, and print its folder or GGUF file");
  add("tokenize", tokenize, "Print the token ids of standard input");
  add("perplexity", perplexity, "Measure how well a model predicts a text");
  add("quantize", quantize, "Write a quantized copy of a model");
  add("bench", bench, "Measure a running server under load");
  const auto flags_of = [&specs](const char* name) -> FlagSet& {
    return std::ranges::find(specs, name, &CommandSpec::name)->flags;
  };
  for (const char* name : {"serve", "router"}) {
    flags_of(name).AddSwitch("--disable-log-requests", invocation.disable_log_requests,
                             "Leave out the line that each request gets as it ends");
  }

  ABSL_ASSIGN_OR_RETURN(const CommandChoice choice,
                        ParseCommandLine({argv, static_cast<size_t>(argc)}, specs));
  if (choice.command == nullptr) return Invocation{PrintCommand{choice.text}};
  if (choice.command->name == "serve") {
    ABSL_RETURN_IF_ERROR(CountWorkers(flags_of("serve"), serve));
    DescribeWorkers(flags_of("serve"), flags_of("worker"), serve);
  }
  choosers[choice.command->name]();
  return invocation;
}

}  // namespace baton
