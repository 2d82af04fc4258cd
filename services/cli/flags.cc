#include "services/cli/flags.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iterator>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "services/grpc/address.h"
#include "services/metrics/exposition.h"

namespace baton {
namespace {

constexpr char kDefaultModel[] = "HuggingFaceTB/SmolLM2-360M-Instruct";
constexpr int kMaxPort = 65535;

// `serve` passes the flags of this group on to its workers.
constexpr char kEngineGroup[] = "Engine";

// A check whose error says what was expected.
CLI::Validator Expect(const std::string& what, std::function<bool(const std::string&)> accepts) {
  return {[what, accepts = std::move(accepts)](const std::string& value) {
            return accepts(value) ? "" : absl::StrCat("expected ", what, ", got '", value, "'");
          },
          ""};
}

// Also rewrites the value in plain decimal, since CLI11 would read "010" as octal.
CLI::Validator Integer(int64_t min, int64_t max = std::numeric_limits<int32_t>::max()) {
  return {[min, max](std::string& value) {
            int64_t number = 0;
            if (!absl::SimpleAtoi(value, &number) || number < min || number > max) {
              return absl::StrCat("expected a whole number from ", min, " to ", max, ", got '",
                                  value, "'");
            }
            value = absl::StrCat(number);
            return std::string();
          },
          ""};
}

CLI::Validator Real(const std::string& what, bool (*accepts)(double)) {
  return Expect(what, [accepts](const std::string& value) {
    double number = 0;
    return absl::SimpleAtod(value, &number) && accepts(number);
  });
}

CLI::Validator NonNegative() {
  return Real("a number that is not negative", [](double number) { return number >= 0; });
}

// Up to about a year, so that a deadline never overflows a clock.
CLI::Validator Seconds() {
  return Real("seconds, from 0 to 3e7",
              [](double seconds) { return seconds >= 0 && seconds <= 3e7; });
}

CLI::Validator PositiveSeconds() {
  return Real("seconds, above 0 and at most 3e7",
              [](double seconds) { return seconds > 0 && seconds <= 3e7; });
}

CLI::Validator Address() {
  return Expect("HOST:PORT", [](const std::string& value) {
    const absl::StatusOr<WorkerTarget> target = ParseWorkerTarget(value);
    return target.ok() && !target->is_dns;
  });
}

CLI::Validator OneOf(const std::vector<std::string>& names) {
  return Expect("one of " + absl::StrJoin(names, ", "), [names](const std::string& value) {
    return std::ranges::find(names, value) != names.end();
  });
}

// A flag that takes one of several names. The first is the default.
template <typename T>
CLI::Option* AddChoice(CLI::App& app, const std::string& flag, T& field, const std::string& help,
                       const std::vector<std::pair<std::string, T>>& choices) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto set = [&field, choices](const std::string& value) {
    field = std::ranges::find(choices, value, &std::pair<std::string, T>::first)->second;
  };
  return app.add_option_function<std::string>(flag, set, help)
      ->check(OneOf(names))
      ->type_name(absl::StrJoin(names, "|"))
      ->default_str(names.front());
}

CLI::Option* AddSeconds(CLI::App& app, const std::string& flag, std::chrono::milliseconds& field,
                        const std::string& help) {
  using Duration = std::chrono::duration<double>;
  const auto set = [&field](double seconds) {
    field = std::chrono::ceil<std::chrono::milliseconds>(Duration(seconds));
  };
  return app.add_option_function<double>(flag, set, help)
      ->default_str(absl::StrCat(Duration(field).count()));
}

void AddSourceFlags(CLI::App& app, ModelSource& source) {
  app.add_option("MODEL", source.model, "A Hugging Face name, or a folder");
  app.add_option("--revision", source.revision, "The model's branch, tag or commit")
      ->default_str("main");
}

void AddListenFlags(CLI::App& app, ListenOptions& options) {
  app.option_defaults()->group("Network");
  app.add_option("--host", options.host, "The address to listen on; 0.0.0.0 is every interface")
      ->check(Expect("an address or a host name",
                     [](const std::string& host) { return !host.empty(); }));
  app.add_option("--port", options.port, "The HTTP port; 0 picks a free one")
      ->transform(Integer(0, kMaxPort));
  app.add_option("--grpc-port", options.grpc_port, "The gRPC port; 0 picks a free one")
      ->transform(Integer(0, kMaxPort));
  app.add_option("--metrics-prefix", options.metrics_prefix,
                 "The start of every metric's name; vllm: suits vLLM's dashboards")
      ->check(Expect("letters, digits, '_' and ':', and no digit first", IsValidMetricsPrefix));
}

void AddRouterFlags(CLI::App& app, RouterOptions& options) {
  app.option_defaults()->group("Router");
  DispatchOptions& dispatch = options.dispatch;
  AddChoice(app, "--routing", dispatch.routing, "How a request's worker is chosen",
            {{"cache-aware", RoutingPolicy::kCacheAware},
             {"least-load", RoutingPolicy::kLeastLoad},
             {"round-robin", RoutingPolicy::kRoundRobin}});
  app.add_flag("--failover,!--no-failover", dispatch.failover,
               "Continue a lost worker's requests on another. Default: on");
  AddSeconds(app, "--worker-timeout", dispatch.worker_timeout,
             "Seconds of silence after which a worker counts as frozen")
      ->check(PositiveSeconds());
  AddSeconds(app, "--outage-timeout", dispatch.no_worker_timeout,
             "Seconds that requests wait once their model has no worker left")
      ->check(Seconds());
  app.add_option("--max-queued-requests", dispatch.max_queued_requests,
                 "Requests that may wait for a worker; one more gets 429")
      ->transform(Integer(1));
  app.add_option("--max-stream-buffer-bytes", options.max_stream_buffer_bytes,
                 "Output that a client may leave unread before its request is ended")
      ->transform(Integer(1));
  app.add_option("--tokenizer-threads", options.num_text_threads,
                 "Threads that render chat templates and tokenize")
      ->transform(Integer(1, 256));
  app.add_flag("--escape-special-tokens", options.escape_special_tokens,
               "Keep special tokens that are typed in chat messages as plain text");
}

void AddModelFlags(CLI::App& app, ModelOptions& options) {
  AddSourceFlags(app, options.source);
  app.add_option("--served-model-name", options.engine.served_model_name,
                 "The model's name in the API")
      ->default_str("MODEL");
  app.add_option("--chat-template", options.chat_template,
                 "A Jinja file, or a template itself, to use instead of the model's");
}

void AddEngineFlags(CLI::App& app, EngineOptions& options) {
  app.option_defaults()->group(kEngineGroup);
  AddChoice(app, "--device", options.device, "auto is a GPU if there is one",
            {{"auto", DeviceKind::kAuto}, {"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}});
  app.add_option("--device-index", options.device_index,
                 "The GPU to use, or the first of several, among the visible ones")
      ->transform(Integer(0, 1023));
  AddChoice(app, "--dtype", options.dtype,
            "The type on a GPU; auto is the checkpoint's. The CPU computes in float32",
            {{"auto", std::nullopt},
             {"bfloat16", DType::kBF16},
             {"float16", DType::kF16},
             {"half", DType::kF16},
             {"float32", DType::kF32},
             {"float", DType::kF32}});
  AddChoice(app, "--load-format", options.load_format,
            "dummy makes random weights from config.json alone",
            {{"auto", LoadFormat::kAuto},
             {"safetensors", LoadFormat::kAuto},
             {"dummy", LoadFormat::kDummy}});
  app.add_option("--quantization", options.quantization,
                 "fp8 quantizes a plain checkpoint as it loads. Default: as the files say");
  app.add_option("--tensor-parallel-size", options.tensor_parallel_size,
                 "Processes that share each copy of the model, on a GPU each")
      ->transform(Integer(1, 256));
  app.add_option("--threads", options.threads, "CPU threads per worker; 0 shares out the cores")
      ->transform(Integer(0, 1024));
  app.add_option("--max-model-len", options.max_model_len,
                 "The longest prompt plus output, in tokens. Default: the model's limit, or what "
                 "the KV cache holds if that is less")
      ->transform(Integer(1));
  app.add_option("--max-num-seqs", options.max_num_seqs,
                 "Sequences that a worker runs at once. Default: 256 on a GPU, 64 on the CPU")
      ->transform(Integer(1));
  app.add_option("--max-num-batched-tokens", options.max_num_batched_tokens,
                 "Tokens in one step. Default: 8192 on a GPU, 512 on the CPU")
      ->transform(Integer(1));
  app.add_option("--gpu-memory-utilization", options.gpu_memory_utilization,
                 "The share of a GPU's memory that a worker may hold")
      ->check(Real("a number above 0 and at most 1", [](double x) { return x > 0 && x <= 1; }));
  app.add_option("--kv-cache-tokens", options.kv_cache_tokens,
                 "The size of a worker's KV cache. Default: chosen from the memory there is")
      ->transform(Integer(1));
  AddChoice(app, "--kv-cache-dtype", options.fp8_kv_cache, "auto is the activations' type",
            {{"auto", false}, {"fp8", true}, {"fp8_e4m3", true}});
  app.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching", options.enable_prefix_caching,
               "Reuse the KV blocks of equal prefixes. Default: on");
  app.add_flag("--enforce-eager", options.enforce_eager,
               "Launch every kernel by itself, instead of replaying CUDA graphs");
  app.add_flag(
      "--deterministic", options.deterministic,
      "Give a request the same output in any batch, from any cache and on any like worker");
  app.add_option("--swap-space", options.swap_space,
                 "GiB of host memory per worker that keep evicted KV blocks; 0 is none")
      ->check(Real("GiB, from 0 to 65536", [](double gib) { return gib >= 0 && gib <= 65536; }));
  app.add_option("--step-timeout", options.step_timeout,
                 "Seconds after which a step counts as stuck, which ends the worker")
      ->check(PositiveSeconds());
  app.add_option("--handoff-buffer-mb", options.handoff_buffer_mb,
                 "MiB through which KV blocks pass between workers; 0 turns hand-off off. Default: "
                 "chosen for the device")
      ->transform(Integer(0));
  app.add_option("--handoff-timeout", options.handoff_timeout,
                 "Seconds for which a hand-off may make no progress")
      ->check(PositiveSeconds());
}

void AddNodeFlags(CLI::App& app, EngineOptions& options) {
  app.option_defaults()->group("Several hosts");
  app.add_option("--nnodes", options.nnodes, "Hosts that the tensor-parallel ranks are spread over")
      ->transform(Integer(1, 256));
  app.add_option("--node-rank", options.node_rank, "Which of them this is; host 0 serves")
      ->transform(Integer(0, 255));
  app.add_option("--master-addr", options.master_addr, "The address of host 0");
  app.add_option("--master-port", options.master_port, "The port where host 0 waits for the others")
      ->transform(Integer(1, kMaxPort));
}

void AddDrainFlag(CLI::App& app, double& seconds, const std::string& help) {
  app.add_option("--drain-timeout", seconds, help)->check(Seconds());
}

void AddFlags(CLI::App& app, ServeCommand& command) {
  command.model.source.model = kDefaultModel;
  AddModelFlags(app, command.model);
  app.add_option("--workers", command.workers, "Worker processes, each with a copy of the model")
      ->transform(Integer(1, 256));
  app.add_option("--roles", command.roles, "The role of each worker, such as prefill,decode")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->allow_extra_args(false)
      ->delimiter(',')
      ->check(OneOf({"both", "prefill", "decode"}))
      ->type_name("ROLE,...")
      ->default_str("");
  AddDrainFlag(app, command.drain_timeout, "Seconds that open requests get after SIGTERM");
  AddListenFlags(app, command.listen);
  AddEngineFlags(app, command.model.engine);
  AddRouterFlags(app, command.router);
}

void AddFlags(CLI::App& app, RouterCommand& command) {
  const auto set_workers = [&command](const std::vector<std::string>& values) {
    for (const std::string& value : values) command.workers.push_back(*ParseWorkerTarget(value));
  };
  const auto check = [](const std::string& value) {
    return std::string(ParseWorkerTarget(value).status().message());
  };
  app.add_option_function<std::vector<std::string>>(
         "--worker", set_workers,
         "The gRPC address of each worker, or dns:///NAME:PORT for all the addresses of a name")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->delimiter(',')
      ->check(check)
      ->type_name("HOST:PORT")
      ->default_str("");
  AddDrainFlag(app, command.drain_timeout, "Seconds that open requests get after SIGTERM");
  AddListenFlags(app, command.listen);
  AddRouterFlags(app, command.router);
}

void AddFlags(CLI::App& app, WorkerCommand& command) {
  AddModelFlags(app, command.model);
  AddChoice(app, "--role", command.model.engine.role, "The part of a request that routers give it",
            {{"both", WorkerRole::kBoth},
             {"prefill", WorkerRole::kPrefill},
             {"decode", WorkerRole::kDecode}});
  AddDrainFlag(app, command.drain_timeout, "Seconds that its sequences get to move after SIGTERM");
  AddListenFlags(app, command.listen);
  AddEngineFlags(app, command.model.engine);
  AddNodeFlags(app, command.model.engine);
}

void AddTargetFlag(CLI::App& app, std::string& target) {
  app.add_option("--target", target, "The router's gRPC address")
      ->check(Address())
      ->type_name("HOST:PORT");
}

void AddFlags(CLI::App& app, StatusCommand& command) {
  AddTargetFlag(app, command.target);
  app.add_flag("--json", command.json, "Print one JSON object instead of a table");
}

void AddFlags(CLI::App& app, DrainCommand& command) {
  app.add_option("WORKER", command.worker, "Its address or id, as `baton status` shows them");
  AddTargetFlag(app, command.target);
}

void AddClientFlags(CLI::App& app, std::string& target, std::string& model) {
  AddTargetFlag(app, target);
  app.add_option("--model", model, "The model to ask, if the router has several");
}

CLI::Validator Seed() { return Integer(-1, std::numeric_limits<int64_t>::max()); }

void AddFlags(CLI::App& app, ChatCommand& command) {
  app.add_option("MESSAGE", command.message, "Answer this one message, and exit");
  AddClientFlags(app, command.target, command.model);
  app.add_option("--system-prompt", command.system_prompt, "The system message");
  app.add_option("--temperature", command.temperature, "0 is greedy. Default: the model's")
      ->check(NonNegative());
  app.add_option("--max-tokens", command.max_tokens,
                 "The longest answer. Default: to the end of the context")
      ->transform(Integer(1));
  app.add_option("--seed", command.seed, "Fixes the random numbers")->transform(Seed());
}

void AddFlags(CLI::App& app, PullCommand& command) { AddSourceFlags(app, command.source); }

void AddFlags(CLI::App& app, TokenizeCommand& command) {
  AddSourceFlags(app, command.source);
  app.add_flag("--no-special", command.no_special, "Leave out added tokens such as BOS");
  app.add_flag("--json", command.json, R"(Print {"tokens": [...], "count": N})");
}

void AddFlags(CLI::App& app, BenchCommand& command) {
  LoadOptions& load = command.load;
  AddClientFlags(app, load.target, load.model);
  app.add_option("--input-len", load.input_len, "Tokens per prompt")->transform(Integer(1));
  app.add_option("--output-len", load.output_len, "Tokens per answer")->transform(Integer(1));
  app.add_option("--num-prompts", load.num_prompts, "Requests. Default: 100, or all of a trace")
      ->transform(Integer(1));
  app.add_option("--max-concurrency", load.max_concurrency, "Requests in flight; 0 is no limit")
      ->transform(Integer(0));
  app.add_option("--request-rate", load.request_rate,
                 "Poisson arrivals per second; inf is all at once, or at a trace's own times")
      ->check(Real("a number above 0", [](double rate) { return rate > 0; }));
  app.add_option("--num-warmups", load.num_warmups, "Requests to run first and not measure")
      ->transform(Integer(0));
  app.add_option("--trace", load.trace, "A Mooncake trace (JSON Lines) to take lengths from");
  app.add_option("--temperature", load.temperature, "0 is greedy")->check(NonNegative());
  app.add_option("--top-p", load.top_p, "Nucleus sampling; 1 is off")->check(NonNegative());
  app.add_option("--seed", load.seed, "Fixes prompts, arrivals and sampling")->transform(Seed());
  app.add_flag("--json", command.json, "Print the report as one JSON object");
}

void AddLogFlags(CLI::App& app, absl::LogSeverityAtLeast& level) {
  AddChoice(app, "--log-level", level, "The least that is logged to standard error",
            {{"info", absl::LogSeverityAtLeast::kInfo},
             {"warning", absl::LogSeverityAtLeast::kWarning},
             {"error", absl::LogSeverityAtLeast::kError}});
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// Refuses the first argument that `app` did not understand, naming the closest that it would have.
absl::Status RefuseUnknownArguments(const CLI::App& app, std::string_view usage) {
  std::vector<std::string> unknown = app.remaining();
  std::erase(unknown, "--");
  if (unknown.empty()) return absl::OkStatus();
  const std::string word = unknown.front().substr(0, unknown.front().find('='));

  std::vector<std::string> known;
  for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  const auto distance = [&](const std::string& name) { return EditDistance(word, name); };
  const std::string closest = std::ranges::min(known, {}, distance);
  const bool is_close = distance(closest) <= 1 + word.size() / 5;
  return absl::InvalidArgumentError(
      absl::StrCat("unknown argument '", word, "'",
                   is_close ? absl::StrCat("; did you mean ", closest, "?") : ".", " See `", usage,
                   " --help`."));
}

// The variables that set `option`, each with the name that it stands for.
std::vector<std::pair<std::string, std::string>> VariablesOf(const CLI::Option& option) {
  if (option.get_name() == "MODEL") return {{"BATON_MODEL", ""}};
  std::vector<std::pair<std::string, std::string>> variables;
  for (const std::string& name : option.get_lnames()) {
    if (name == "help") continue;
    const std::string upper = absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
    variables.emplace_back("BATON_" + upper, name);
  }
  return variables;
}

absl::Status ApplyVariable(CLI::Option& option, const std::string& name, const std::string& value) {
  if (option.get_expected_max() == 0) {
    const std::string word = absl::AsciiStrToLower(value);
    bool on = word == "on";
    if (!on && word != "off" && !absl::SimpleAtob(word, &on)) {
      return absl::InvalidArgumentError(absl::StrCat("expected 1 or 0, got '", value, "'"));
    }
    option.add_result(option.get_flag_value(name, on ? "true" : "false"));
  } else if (option.get_delimiter() != '\0') {
    for (const auto item : absl::StrSplit(value, absl::ByAnyChar(", \t\r\n"), absl::SkipEmpty())) {
      option.add_result(std::string(item));
    }
  } else {
    option.add_result(value);
  }
  try {
    option.run_callback();
  } catch (const CLI::Error& error) {
    return absl::InvalidArgumentError(error.what());
  }
  return absl::OkStatus();
}

// CLI11 can read variables itself, but it silently skips a value that fails its check.
absl::Status ApplyEnvironment(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    for (const auto& [variable, name] : VariablesOf(*option)) {
      const char* value = std::getenv(variable.c_str());
      if (option->count() > 0 || value == nullptr || *value == '\0') continue;
      if (const absl::Status status = ApplyVariable(*option, name, value); !status.ok()) {
        return absl::InvalidArgumentError(
            absl::StrCat(variable, " in the environment: ", status.message()));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status RequireArguments(const CLI::App& app, std::string_view usage) {
  for (const CLI::Option* option : app.get_options()) {
    const std::string name = option->get_name();
    const bool needed = (name == "MODEL" || name == "WORKER" || name == "--worker") &&
                        option->get_default_str().empty();
    if (needed && option->count() == 0) {
      return absl::InvalidArgumentError(
          absl::StrCat(name, " is missing. See `", usage, " --help`."));
    }
  }
  return absl::OkStatus();
}

// --roles also gives the number of workers.
absl::Status CountWorkers(const CLI::App& serve, ServeCommand& command) {
  if (command.roles.empty()) return absl::OkStatus();
  if (serve.count("--workers") > 0 && command.workers != std::ssize(command.roles)) {
    return absl::InvalidArgumentError(absl::StrCat("--roles names ", command.roles.size(),
                                                   " workers, but --workers is ", command.workers));
  }
  command.workers = static_cast<int>(command.roles.size());
  return absl::OkStatus();
}

void DescribeWorkers(const CLI::App& serve, const CLI::App& worker, ServeCommand& command) {
  for (const CLI::Option* option : serve.get_options()) {
    const std::string name = option->get_name();
    const bool shared =
        option->get_group() == kEngineGroup || name == "--log-level" || name == "--drain-timeout";
    if (!shared || option->count() == 0) continue;
    command.worker_flags.push_back(
        absl::StrCat("--", option->get_lnames().front(), "=", option->results().back()));
  }
  for (const CLI::Option* option : worker.get_options()) {
    for (const auto& variable : VariablesOf(*option)) {
      command.worker_variables.push_back(variable.first);
    }
  }
}

void SetConventions(CLI::App& app) {
  app.set_version_flag("--version", "baton " BATON_VERSION, "Print the version and exit");
  app.footer(
      "Every flag is also a variable: --max-model-len is BATON_MAX_MODEL_LEN, and MODEL is "
      "BATON_MODEL. The command line wins.");
  app.require_subcommand(0, 1);
  // Unknown arguments are refused later, with a suggestion.
  app.allow_extras();
  app.option_defaults()->always_capture_default();
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.get_formatter()->column_width(36);
  app.get_formatter()->right_column_width(64);
}

}  // namespace

absl::StatusOr<Invocation> ParseInvocation(int argc, const char* const* argv) {
  CLI::App app("Baton: an LLM inference cluster. Start with `baton serve`.", "baton");
  SetConventions(app);

  Invocation invocation;
  ServeCommand serve;
  RouterCommand router;
  WorkerCommand worker;
  StatusCommand status;
  DrainCommand drain;
  ChatCommand chat;
  PullCommand pull;
  TokenizeCommand tokenize;
  BenchCommand bench;
  std::vector<std::pair<CLI::App*, std::function<void()>>> commands;
  const auto add = [&](const char* name, auto& command, const char* help) {
    CLI::App* flags = app.add_subcommand(name, help);
    AddLogFlags(*flags, invocation.log_level);
    AddFlags(*flags, command);
    commands.emplace_back(flags, [&invocation, &command] { invocation.command = command; });
  };
  add("serve", serve, "Serve a model: a router and its worker processes");
  add("router", router, "Serve the API, in front of workers that run elsewhere");
  add("worker", worker, "Run a model for routers");
  add("status", status, "Show the workers of a running router");
  add("drain", drain, "Move a worker's requests to others, and stop it");
  add("chat", chat, "Talk to a running server");
  add("pull", pull, "Download a model, and print its folder");
  add("tokenize", tokenize, "Print the token ids of standard input");
  add("bench", bench, "Measure a running server under load");

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return Invocation{PrintCommand{app.help()}};
  } catch (const CLI::CallForVersion& version) {
    return Invocation{PrintCommand{absl::StrCat(version.what(), "\n")}};
  } catch (const CLI::Error& error) {
    return absl::InvalidArgumentError(error.what());
  }
  ABSL_RETURN_IF_ERROR(RefuseUnknownArguments(app, "baton"));

  for (const auto& [flags, choose] : commands) {
    if (!flags->parsed()) continue;
    const std::string usage = "baton " + flags->get_name();
    ABSL_RETURN_IF_ERROR(RefuseUnknownArguments(*flags, usage));
    ABSL_RETURN_IF_ERROR(ApplyEnvironment(*flags));
    ABSL_RETURN_IF_ERROR(RequireArguments(*flags, usage));
    ABSL_RETURN_IF_ERROR(CountWorkers(*app.get_subcommand("serve"), serve));
    DescribeWorkers(*app.get_subcommand("serve"), *app.get_subcommand("worker"), serve);
    choose();
    return invocation;
  }
  return absl::InvalidArgumentError(absl::StrCat("a command is missing.\n\n", app.help()));
}

}  // namespace baton
