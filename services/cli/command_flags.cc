#include "services/cli/command_flags.h"

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "kernels/adapter_ops.h"
#include "services/cli/security_flags.h"
#include "services/grpc/address.h"
#include "services/metrics/exposition.h"

namespace baton {
namespace {

constexpr char kDefaultModel[] = "HuggingFaceTB/SmolLM2-360M-Instruct";
constexpr int kMaxPort = 65535;

void AddSourceFlags(FlagSet& flags, ModelSource& source) {
  flags
      .Add("MODEL", source.model,
           "A Hugging Face name (NAME:Q4_K_M picks a GGUF model), a folder or a .gguf file")
      .required = source.model.empty();
  flags.Add("--revision", source.revision, "The model's branch, tag or commit").default_text =
      "main";
}

void AddListenFlags(FlagSet& flags, ListenOptions& options) {
  flags.StartGroup("Network");
  flags.Add(
      "--host", options.host, "The address to listen on; 0.0.0.0 is every interface",
      TextThat("an address or a host name", [](const std::string& host) { return !host.empty(); }));
  flags.Add("--port", options.port, "The HTTP port; 0 picks a free one", Integer(0, kMaxPort));
  flags.Add("--grpc-port", options.grpc_port, "The gRPC port; 0 picks a free one",
            Integer(0, kMaxPort));
  flags.Add("--metrics-prefix", options.metrics_prefix,
            "The start of every metric's name; vllm: suits vLLM's dashboards",
            TextThat("letters, digits, '_' and ':', and no digit first", IsValidMetricsPrefix));
}

void AddRouterFlags(FlagSet& flags, RouterOptions& options) {
  flags.StartGroup("Router");
  DispatchOptions& dispatch = options.dispatch;
  const auto named = [](RoutingPolicy policy) {
    return std::pair(std::string(RoutingPolicyName(policy)), policy);
  };
  flags.AddChoice("--routing", dispatch.routing, "How a request's worker is chosen",
                  {named(RoutingPolicy::kCacheAware), named(RoutingPolicy::kLeastLoad),
                   named(RoutingPolicy::kRoundRobin)});
  flags.AddSwitch("--failover", dispatch.failover,
                  "Continue a lost worker's requests on another. Default: on");
  flags.Add("--worker-timeout", dispatch.worker_timeout,
            "Seconds of silence after which a worker counts as frozen", PositiveSeconds());
  flags.Add("--outage-timeout", dispatch.no_worker_timeout,
            "Seconds that requests wait once their model has no worker left", Seconds());
  flags.Add("--max-queued-requests", dispatch.max_queued_requests,
            "Requests that may wait for a worker; one more gets 429", Integer(1));
  flags.Add("--max-stream-buffer-bytes", options.max_stream_buffer_bytes,
            "Output that a client may leave unread before its request is ended", Integer(1));
  flags.Add("--tokenizer-threads", options.num_text_threads,
            "Threads that render chat templates and tokenize", Integer(1, 256));
  flags.AddSwitch("--escape-special-tokens", options.escape_special_tokens,
                  "Keep special tokens that are typed in chat messages as plain text");
}

void AddModelFlags(FlagSet& flags, ModelOptions& options) {
  AddSourceFlags(flags, options.source);
  flags.Add("--served-model-name", options.engine.served_model_name, "The model's name in the API")
      .default_text = "MODEL";
  flags.Add("--chat-template", options.chat_template,
            "A Jinja file, or a template itself, to use instead of the model's");
}

// What the model computes on, and with.
void AddDeviceFlags(FlagSet& flags, EngineOptions& options) {
  flags.StartGroup(kEngineGroup);
  flags.AddChoice(
      "--device", options.device, "auto is a GPU if there is one",
      {{"auto", DeviceKind::kAuto}, {"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}});
  flags.Add("--device-index", options.device_index,
            "The GPU to use, or the first of several, among the visible ones", Integer(0, 1023));
  flags.AddChoice("--dtype", options.dtype,
                  "The type on a GPU; auto is the checkpoint's. The CPU computes in float32",
                  {{"auto", std::nullopt},
                   {"bfloat16", DType::kBF16},
                   {"float16", DType::kF16},
                   {"half", DType::kF16},
                   {"float32", DType::kF32},
                   {"float", DType::kF32}});
  flags.Add("--threads", options.threads,
            "CPU threads per worker, divided among its ranks; 0 shares out the cores",
            Integer(0, 1024));
}

bool IsExpertCount(const std::string& text) {
  int count = 0;
  return text == "all" || text == "auto" || (absl::SimpleAtoi(text, &count) && count >= 0);
}

// The same as AddDeviceFlags, and how its weights and keys are held.
void AddLoadFlags(FlagSet& flags, EngineOptions& options) {
  AddDeviceFlags(flags, options);
  flags.AddChoice("--load-format", options.load_format,
                  "dummy makes random weights from config.json alone",
                  {{"auto", LoadFormat::kAuto},
                   {"safetensors", LoadFormat::kAuto},
                   {"dummy", LoadFormat::kDummy}});
  flags.Add("--quantization", options.quantization,
            "fp8 quantizes a plain checkpoint as it loads. Default: as the files say");
  flags.AddChoice("--kv-cache-dtype", options.fp8_kv_cache, "auto is the activations' type",
                  {{"auto", false}, {"fp8", true}, {"fp8_e4m3", true}});
  flags.Add(
      "--cpu-experts", options.cpu_experts,
      "Experts of each layer that run on the CPU beside a GPU; auto is those that do not fit it",
      TextThat("all, auto or a number", IsExpertCount, "all|auto|N"));
}

void AddAdapterFlags(FlagSet& flags, EngineOptions& options) {
  flags
      .Add("--lora-modules", options.lora_modules,
           "LoRA adapters, which requests name as their model",
           TextThat(
               "NAME=FOLDER", [](const std::string& text) { return absl::StrContains(text, '='); },
               "NAME=FOLDER"))
      .kind = Flag::Kind::kPairs;
  flags.Add("--lora-dir", options.lora_dir,
            "The folder from which admin calls may load adapters. Default: none");
  flags.AddSwitch("--enable-lora", options.enable_lora,
                  "Accepted for vLLM's sake; --lora-modules or --lora-dir is enough");
  flags.Add("--max-loras", options.max_loras, "Adapters on the device, and so in one batch",
            Integer(1, 1024));
  flags.Add("--max-lora-rank", options.max_lora_rank,
            "The highest rank of an adapter. Default: that of --lora-modules, and at least 16",
            Integer(1, kMaxAdapterRank));
}

void AddEngineFlags(FlagSet& flags, EngineOptions& options) {
  AddLoadFlags(flags, options);
  flags.Add("--tensor-parallel-size", options.tensor_parallel_size,
            "Processes that share each copy of the model, on a GPU each", Integer(1, 256));
  flags.Add("--rank-timeout", options.rank_timeout,
            "Seconds of silence after which a tensor-parallel rank counts as frozen, which ends "
            "its group",
            PositiveSeconds());
  flags.Add("--max-model-len", options.max_model_len,
            "The longest prompt plus output, in tokens. Default: the model's limit, or what "
            "the KV cache holds if that is less",
            Integer(1));
  flags.Add("--max-num-seqs", options.max_num_seqs,
            "Sequences that a worker runs at once. Default: 256 on a GPU, 64 on the CPU",
            Integer(1));
  flags.Add("--max-num-batched-tokens", options.max_num_batched_tokens,
            "Tokens in one step. Default: 8192 on a GPU, 512 on the CPU", Integer(1));
  flags.Add("--gpu-memory-utilization", options.gpu_memory_utilization,
            "The share of a GPU's memory that a worker may hold",
            Real("a number above 0 and at most 1", [](double x) { return x > 0 && x <= 1; }));
  flags.Add("--kv-cache-tokens", options.kv_cache_tokens,
            "The size of a worker's KV cache. Default: chosen from the memory there is",
            Integer(1));
  flags.AddSwitch("--enable-prefix-caching", options.enable_prefix_caching,
                  "Reuse the KV blocks of equal prefixes. Default: on");
  flags.AddSwitch("--enforce-eager", options.enforce_eager,
                  "Launch every kernel by itself, instead of replaying CUDA graphs");
  flags.AddSwitch(
      "--deterministic", options.deterministic,
      "Give a request the same output in any batch, from any cache and on any like worker");
  flags.Add("--speculative-config", options.speculative_config,
            R"(Speculative decoding, as JSON: {"method": "ngram", "num_speculative_tokens": 5}, )"
            R"(or a draft "model" in place of the method. Default: off)");
  AddAdapterFlags(flags, options);
  flags.Add("--swap-space", options.swap_space,
            "GiB of host memory per worker that keep evicted KV blocks; 0 is none",
            Real("GiB, from 0 to 65536", [](double gib) { return gib >= 0 && gib <= 65536; }));
  flags.Add("--step-timeout", options.step_timeout,
            "Seconds after which a step counts as stuck, which ends the worker", PositiveSeconds());
  flags.Add("--grammar-timeout", options.grammar_timeout,
            "Seconds of CPU time in which the grammar of a structured output must compile",
            PositiveSeconds());
  flags.Add("--handoff-buffer-mb", options.handoff_buffer_mb,
            "MiB through which KV blocks pass between workers; 0 turns hand-off off. Default: "
            "chosen for the device",
            Integer(0));
  flags.Add("--handoff-timeout", options.handoff_timeout,
            "Seconds for which a hand-off may make no progress", PositiveSeconds());
}

void AddNodeFlags(FlagSet& flags, EngineOptions& options) {
  flags.StartGroup("Several hosts");
  flags.Add("--nnodes", options.nnodes, "Hosts that the tensor-parallel ranks are spread over",
            Integer(1, 256));
  flags.Add("--node-rank", options.node_rank, "Which of them this is; host 0 serves",
            Integer(0, 255));
  flags.Add("--master-addr", options.master_addr, "The address of host 0");
  flags.Add("--master-port", options.master_port, "The port where host 0 waits for the others",
            Integer(1, kMaxPort));
}

void AddDrainFlag(FlagSet& flags, double& seconds, const std::string& help) {
  flags.Add("--drain-timeout", seconds, help, Seconds());
}

void AddTargetFlag(FlagSet& flags, std::string& target) {
  const auto is_address = [](const std::string& text) {
    const absl::StatusOr<WorkerTarget> parsed = ParseWorkerTarget(text);
    return parsed.ok() && !parsed->is_dns;
  };
  flags.Add("--target", target, "The router's gRPC address",
            TextThat("HOST:PORT", is_address, "HOST:PORT"));
}

void AddClientFlags(FlagSet& flags, std::string& target, std::string& model) {
  AddTargetFlag(flags, target);
  flags.Add("--model", model, "The model to ask, if the router has several");
}

ValueType<int64_t> Seed() { return Integer(-1, std::numeric_limits<int64_t>::max()); }

}  // namespace

void AddFlags(FlagSet& flags, ServeCommand& command) {
  command.model.source.model = kDefaultModel;
  AddModelFlags(flags, command.model);
  flags.Add("--workers", command.workers, "Worker processes, each with a copy of the model",
            Integer(1, 256));
  flags
      .Add("--roles", command.roles, "The role of each worker, such as prefill,decode",
           OneOf({"both", "prefill", "decode"}))
      .kind = Flag::Kind::kList;
  AddDrainFlag(flags, command.drain_timeout, "Seconds that open requests get after SIGTERM");
  AddListenFlags(flags, command.listen);
  AddApiSecurityFlags(flags, command.listen.security);
  AddEngineFlags(flags, command.model.engine);
  AddRouterFlags(flags, command.router);
}

void AddFlags(FlagSet& flags, RouterCommand& command) {
  Flag& workers = flags.Add(
      "--worker", command.workers,
      "The gRPC address of each worker, or dns:///NAME:PORT for all the addresses of a name",
      ValueType<WorkerTarget>{"HOST:PORT", ParseWorkerTarget});
  workers.kind = Flag::Kind::kWords;
  workers.required = true;
  AddDrainFlag(flags, command.drain_timeout, "Seconds that open requests get after SIGTERM");
  AddListenFlags(flags, command.listen);
  AddApiSecurityFlags(flags, command.listen.security);
  AddWorkerLinkFlags(flags, command.listen.worker_links);
  AddRouterFlags(flags, command.router);
}

void AddFlags(FlagSet& flags, WorkerCommand& command) {
  AddModelFlags(flags, command.model);
  flags.AddChoice("--role", command.model.engine.role, "The part of a request that routers give it",
                  {{"both", WorkerRole::kBoth},
                   {"prefill", WorkerRole::kPrefill},
                   {"decode", WorkerRole::kDecode}});
  AddDrainFlag(flags, command.drain_timeout,
               "Seconds that its sequences get to move after SIGTERM");
  AddListenFlags(flags, command.listen);
  AddWorkerSecurityFlags(flags, command.listen.security);
  AddEngineFlags(flags, command.model.engine);
  AddNodeFlags(flags, command.model.engine);
}

void AddFlags(FlagSet& flags, StatusCommand& command) {
  AddTargetFlag(flags, command.target);
  flags.AddSwitch("--json", command.json, "Print one JSON object instead of a table");
  AddClientSecurityFlags(flags, kAdminKeyFlag, command.security);
}

void AddFlags(FlagSet& flags, DrainCommand& command) {
  flags.Add("WORKER", command.worker, "Its address or id, as `baton status` shows them").required =
      true;
  AddTargetFlag(flags, command.target);
  AddClientSecurityFlags(flags, kAdminKeyFlag, command.security);
}

void AddFlags(FlagSet& flags, ChatCommand& command) {
  flags.Add("MESSAGE", command.message,
            "Answer this one message, and exit. Default: a conversation at a terminal, "
            "or else all of standard input");
  AddClientFlags(flags, command.target, command.model);
  flags.Add("--system-prompt", command.system_prompt, "The system message");
  flags.Add("--temperature", command.temperature, "0 is greedy. Default: the model's",
            NonNegative());
  flags.Add("--max-tokens", command.max_tokens,
            "The longest answer. Default: to the end of the context", Integer(1));
  flags.Add("--seed", command.seed, "Fixes the random numbers", Seed());
  AddClientSecurityFlags(flags, kApiKeyFlag, command.security);
}

void AddFlags(FlagSet& flags, PullCommand& command) { AddSourceFlags(flags, command.source); }

void AddFlags(FlagSet& flags, TokenizeCommand& command) {
  AddSourceFlags(flags, command.source);
  flags.AddSwitch("--no-special", command.no_special, "Leave out added tokens such as BOS");
  flags.AddSwitch("--json", command.json, R"(Print {"tokens": [...], "count": N})");
}

void AddFlags(FlagSet& flags, PerplexityCommand& command) {
  AddSourceFlags(flags, command.model.source);
  flags.Add("--text", command.text, "A file of UTF-8 text, or JSON Lines").required = true;
  flags.Add("--ctx-size", command.ctx_size,
            "Tokens in a chunk, of which the second half is scored. Default: 512, or all that the "
            "model or the text has",
            Integer(3));
  flags.Add("--chunks", command.chunks, "The most chunks to score. Default: all", Integer(1));
  flags.Add("--reference", command.reference,
            "A model to compare predictions with: adds KL divergence and top-1 agreement");
  flags.AddSwitch("--json", command.json, R"(Print {"perplexity": P, "tokens": N, ...})");
  AddLoadFlags(flags, command.model.engine);
}

void AddFlags(FlagSet& flags, QuantizeCommand& command) {
  AddSourceFlags(flags, command.model.source);
  const auto is_named = [](const std::string& path) { return !path.empty(); };
  flags.Add("OUT", command.out, "The folder to write", TextThat("a folder", is_named)).required =
      true;
  flags
      .Add("--method", command.method, "awq, awq-nvfp4 and e8p calibrate on --text",
           OneOf(QuantizeMethodNames()))
      .required = true;
  flags.Add("--text", command.text, R"(A file of UTF-8 text, or JSON Lines of {"text": ...})");
  flags.Add("--num-samples", command.num_samples,
            "The most samples to take from the text. Default: 128", Integer(1, 1 << 16));
  flags.Add("--ctx-size", command.ctx_size,
            "Tokens in a sample. Default: 512, or all that the model or the text has",
            Integer(16, 1 << 15));
  flags.Add("--group-size", command.group_size,
            "Weights that share a scale, for awq and rtn. Default: the largest of 128, 64 and 32 "
            "that divides every width",
            Integer(32));
  flags.Add("--scale-rule", command.scale_rule,
            "How NVFP4 scales a block. Default: mse, which is Four Over Six",
            OneOf(ScaleRuleNames()));
  flags.Add("--damping", command.damping,
            "For e8p: more trusts the text less, and 1000 hardly at all. Default: 0.01",
            Real("a number from 0.001 to 1000", [](double x) { return x >= 1e-3 && x <= 1e3; }));
  flags.Add("--max-shard-size", command.max_shard_size, "GB in one safetensors file",
            Real("GB, above 0 and at most 1000", [](double gb) { return gb > 0 && gb <= 1000; }));
  flags.AddSwitch("--overwrite", command.overwrite, "Replace a model that is in OUT");
  flags.AddSwitch("--json", command.json, "Print the report as one JSON object");
  AddDeviceFlags(flags, command.model.engine);
}

void AddFlags(FlagSet& flags, BenchCommand& command) {
  LoadOptions& load = command.load;
  AddClientFlags(flags, load.target, load.model);
  flags.Add("--input-len", load.input_len, "Tokens per prompt", Integer(1));
  flags.Add("--output-len", load.output_len, "Tokens per answer", Integer(1));
  flags.Add("--num-prompts", load.num_prompts, "Requests. Default: 100, or all of a trace",
            Integer(1));
  flags.Add("--max-concurrency", load.max_concurrency, "Requests in flight; 0 is no limit",
            Integer(0));
  flags.Add("--request-rate", load.request_rate,
            "Poisson arrivals per second; inf is all at once, or at a trace's own times",
            Real("a number above 0", [](double rate) { return rate > 0; }));
  flags.Add("--num-warmups", load.num_warmups, "Requests to run first and not measure", Integer(0));
  flags.Add("--trace", load.trace, "A Mooncake trace (JSON Lines) to take lengths from");
  flags.Add("--temperature", load.temperature, "0 is greedy", NonNegative());
  flags.Add("--top-p", load.top_p, "Nucleus sampling; 1 is off", NonNegative());
  flags.Add("--seed", load.seed, "Fixes prompts, arrivals and sampling", Seed());
  flags.AddSwitch("--json", command.json, "Print the report as one JSON object");
  AddClientSecurityFlags(flags, kApiKeyFlag, load.security);
}

}  // namespace baton
