#include "worker/engine/startup.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda_loader.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/model_card.h"
#include "worker/engine/kv_identity.h"
#include "worker/engine/memory_plan.h"
#include "worker/model/model_spec.h"

namespace baton {
namespace {

struct BatchDefaults {
  int max_num_seqs;
  int max_num_batched_tokens;
};
constexpr BatchDefaults kGpuDefaults = {256, 8192};
constexpr BatchDefaults kCpuDefaults = {64, 512};

constexpr int kMaxThreads = 4096;
constexpr int kMaxNumSeqs = 1 << 14;
constexpr int kMaxBatchedTokens = 1 << 20;
// Slots and indices into the token table are int32.
constexpr int kMaxIndex = std::numeric_limits<int32_t>::max();
constexpr int kMaxKvCacheTokens = 1 << 30;
constexpr int kMaxHandoffBufferMb = 1 << 16;
constexpr double kMinTimeoutSeconds = 0.001;
constexpr double kMaxTimeoutSeconds = 1e6;

// Times the phases of start-up, for the log.
class PhaseTimer {
 public:
  void End(std::string_view phase) {
    const auto now = std::chrono::steady_clock::now();
    const std::chrono::duration<double> elapsed = now - std::exchange(start_, now);
    absl::StrAppendFormat(&summary_, "%s%s %.2f s", summary_.empty() ? "" : ", ", phase,
                          elapsed.count());
  }
  const std::string& summary() const { return summary_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::string summary_;
};

absl::Status CheckRange(std::string_view flag, std::optional<int64_t> value, int min, int max) {
  if (!value || (*value >= min && *value <= max)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(flag, " must be from ", min, " to ", max, ", not ", *value));
}

// NaN is in no range.
absl::Status CheckSeconds(std::string_view flag, double value) {
  if (value >= kMinTimeoutSeconds && value <= kMaxTimeoutSeconds) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("%s must be from %g to %.0f seconds, not %g",
                                                    flag, kMinTimeoutSeconds, kMaxTimeoutSeconds,
                                                    value));
}

size_t HostMemoryBytes() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

absl::Status CheckOptions(const EngineOptions& options, const ModelSpec& spec) {
  if (options.max_model_len > spec.max_context) {
    return absl::InvalidArgumentError(absl::StrCat("--max-model-len ", *options.max_model_len,
                                                   " is more than the ", spec.max_context,
                                                   " tokens that config.json gives the model"));
  }
  ABSL_RETURN_IF_ERROR(CheckRange("--max-model-len", options.max_model_len, 2, spec.max_context));
  ABSL_RETURN_IF_ERROR(CheckRange("--max-num-seqs", options.max_num_seqs, 1, kMaxNumSeqs));
  ABSL_RETURN_IF_ERROR(
      CheckRange("--max-num-batched-tokens", options.max_num_batched_tokens, 1, kMaxBatchedTokens));
  ABSL_RETURN_IF_ERROR(
      CheckRange("--kv-cache-tokens", options.kv_cache_tokens, 1, kMaxKvCacheTokens));
  ABSL_RETURN_IF_ERROR(
      CheckRange("--handoff-buffer-mb", options.handoff_buffer_mb, 0, kMaxHandoffBufferMb));
  ABSL_RETURN_IF_ERROR(CheckSeconds("--handoff-timeout", options.handoff_timeout));
  ABSL_RETURN_IF_ERROR(CheckSeconds("--step-timeout", options.step_timeout));
  if (options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--gpu-memory-utilization must be above 0 and at most 1, not ",
                   options.gpu_memory_utilization));
}

// Before memory has had its say about max_model_len.
absl::StatusOr<DecoderLimits> ChooseLimits(const EngineOptions& options, const ModelSpec& spec,
                                           bool is_host) {
  const BatchDefaults defaults = is_host ? kCpuDefaults : kGpuDefaults;
  const int wanted_seqs = options.max_num_seqs.value_or(defaults.max_num_seqs);
  const int num_tokens = options.max_num_batched_tokens.value_or(
      std::max(defaults.max_num_batched_tokens, wanted_seqs));
  // Every running sequence takes a token from each step.
  const int num_seqs = std::min(wanted_seqs, num_tokens);
  LOG_IF(WARNING, options.max_num_seqs > num_seqs)
      << "--max-num-batched-tokens lets only " << num_seqs << " sequences run at once";

  const int longest = kMaxIndex / num_seqs;
  if (options.max_model_len > longest) {
    return absl::InvalidArgumentError(
        absl::StrCat("--max-num-seqs times --max-model-len must be at most ", kMaxIndex));
  }
  return DecoderLimits{
      .max_num_tokens = num_tokens,
      .max_num_seqs = num_seqs,
      .max_model_len = options.max_model_len.value_or(std::min(spec.max_context, longest))};
}

absl::StatusOr<DType> ChooseDType(const EngineOptions& options, const ModelSpec& spec,
                                  bool is_host) {
  if (options.dtype && options.dtype != DType::kF32) {
    LOG_IF(WARNING, is_host) << "--dtype applies to a GPU; the CPU computes in float32";
    return *options.dtype;
  }
  if (options.dtype && !is_host) {
    return absl::InvalidArgumentError(
        "--dtype float32 needs --device cpu; a GPU runs bfloat16 or float16");
  }
  return spec.dtype == DType::kF32 ? DType::kBF16 : spec.dtype;
}

std::string ServedName(const EngineOptions& options) {
  if (!options.served_model_name.empty()) return options.served_model_name;
  std::error_code error;
  const std::filesystem::path folder =
      std::filesystem::absolute(options.model_folder, error).lexically_normal();
  return (folder.has_filename() ? folder : folder.parent_path()).filename().string();
}

// The checkpoint is closed on return, which gives its mapped pages back.
absl::Status LoadDecoder(const EngineOptions& options, const ModelSpec& spec,
                         const DecoderLimits& limits, LoadedModel& model) {
  std::optional<Checkpoint> checkpoint;
  if (options.load_format != LoadFormat::kDummy) {
    ABSL_ASSIGN_OR_RETURN(checkpoint, Checkpoint::Open(options.model_folder));
  }
  const Checkpoint* weights = checkpoint ? &*checkpoint : nullptr;
  ABSL_ASSIGN_OR_RETURN(model.decoder, Decoder::Load(spec, weights, *model.backend, limits));
  model.identity = MakeKvIdentity(spec, weights, model.backend->kv_dtype());
  return absl::OkStatus();
}

// Before the cache is sized, so that the cache gets only what it leaves.
absl::Status SetUpStaging(size_t bytes, LoadedModel& model) {
  if (bytes == 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(model.staging, model.backend->Allocate(bytes),
                        _ << "lower --handoff-buffer-mb");
  model.staging_bytes = bytes;
  return absl::OkStatus();
}

absl::Status SetUpHostTier(int num_blocks, LoadedModel& model, PhaseTimer& timer) {
  if (num_blocks == 0) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(model.executor->AllocateHostTier(num_blocks)) << "lower --swap-space";
  timer.End("host tier");
  return absl::OkStatus();
}

// Graphs hold the cache's address, so they can only be captured once it has been sized. All else
// takes its memory first, by running on a cache of one block; the graphs get a reserve.
absl::StatusOr<MemoryPlan> SetUpGpuCache(const EngineOptions& options, const ModelSpec& spec,
                                         MemorySituation situation, LoadedModel& model,
                                         PhaseTimer& timer) {
  Executor& executor = *model.executor;
  ABSL_RETURN_IF_ERROR(executor.AllocateKvCache(1));
  executor.WarmUpPrefill();
  executor.WarmUpDecode();
  timer.End("warm-up");

  const int num_graphs =
      options.enforce_eager ? 0 : static_cast<int>(GraphBatchSizes(situation.max_num_seqs).size());
  situation.memory = model.backend->memory();
  situation.pending_bytes = GpuReserveBytes(num_graphs, spec.num_layers());
  ABSL_ASSIGN_OR_RETURN(const MemoryPlan plan, PlanMemory(options, situation));
  ABSL_RETURN_IF_ERROR(executor.AllocateKvCache(plan.num_blocks));
  timer.End("KV cache");
  if (num_graphs > 0) {
    executor.CaptureGraphs();
    timer.End(absl::StrCat(num_graphs, " graphs"));
  }

  const MemoryInfo memory = model.backend->memory();
  if (memory.used_bytes > GpuMemoryLimit(options, memory)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "with its graphs the worker holds %s, over the %s that --gpu-memory-utilization allows; "
        "pass --enforce-eager, or a --kv-cache-tokens below %d",
        FormatBytes(memory.used_bytes), FormatBytes(GpuMemoryLimit(options, memory)),
        plan.num_blocks * kBlockSize));
  }
  return plan;
}

// The CPU has no kernels to load and no launches to save, so it needs no warm-up and no graphs.
absl::StatusOr<MemoryPlan> SetUpHostCache(const EngineOptions& options, MemorySituation situation,
                                          LoadedModel& model) {
  situation.memory = model.backend->memory();
  situation.pending_bytes = model.staging_bytes;  // Untouched memory still counts as free.
  ABSL_ASSIGN_OR_RETURN(const MemoryPlan plan, PlanMemory(options, situation));
  ABSL_RETURN_IF_ERROR(model.executor->AllocateKvCache(plan.num_blocks));
  return plan;
}

void LogReady(const ModelSpec& spec, const LoadedModel& model, const PhaseTimer& timer) {
  const Backend& backend = *model.backend;
  const SchedulerConfig& config = model.scheduler_config;
  const size_t cache_bytes = config.num_blocks * KvBlockBytes(spec, backend.kv_dtype());
  LOG(INFO) << "Loaded " << spec.architecture << " on " << backend.device().name << " in "
            << NameOf(backend.activation_dtype()) << ": " << timer.summary();
  LOG(INFO) << "Weights take " << FormatBytes(model.decoder->weight_bytes()) << ", the KV cache "
            << FormatBytes(cache_bytes) << " for " << config.num_blocks * kBlockSize
            << " tokens; up to " << config.max_num_seqs << " sequences of "
            << model.card.max_model_len() << " tokens, " << config.max_num_batched_tokens
            << " tokens a step";
  LOG_IF(INFO, config.num_host_blocks > 0)
      << "The host tier holds " << int64_t{config.num_host_blocks} * kBlockSize << " tokens";
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const EngineOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckRange("--threads", options.threads, 0, kMaxThreads));
  if (options.device == DeviceKind::kCpu) return CreateCpuBackend(options.threads);
  if (options.device == DeviceKind::kCuda || CountCudaDevices() > 0) {
    return CreateCudaBackend(options.device_index);
  }
  std::error_code error;
  if (std::filesystem::exists("/dev/nvidiactl", error)) {
    LOG(WARNING) << "This host has an NVIDIA driver, but the CPU will be used: "
                 << CreateCudaBackend(options.device_index).status().message();
  }
  return CreateCpuBackend(options.threads);
}

absl::StatusOr<LoadedModel> LoadModel(const EngineOptions& options,
                                      std::unique_ptr<Backend> backend) {
  PhaseTimer timer;
  const bool is_host = backend->device().is_host;
  LoadedModel model = {.backend = std::move(backend)};
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(options.model_folder));
  ABSL_RETURN_IF_ERROR(CheckOptions(options, spec));
  ABSL_ASSIGN_OR_RETURN(DecoderLimits limits, ChooseLimits(options, spec, is_host));
  ABSL_ASSIGN_OR_RETURN(const DType dtype, ChooseDType(options, spec, is_host));
  const ModelCardOverrides overrides = {.name = ServedName(options),
                                        .max_model_len = limits.max_model_len,
                                        .chat_template = options.chat_template,
                                        .vocab_size = spec.vocab_size};
  ABSL_ASSIGN_OR_RETURN(model.card, ReadModelCard(options.model_folder, overrides));
  ABSL_RETURN_IF_ERROR(model.backend->Prepare({.dtype = dtype,
                                               .num_heads = spec.num_heads,
                                               .num_kv_heads = spec.num_kv_heads,
                                               .head_dim = spec.head_dim,
                                               .max_num_tokens = limits.max_num_tokens,
                                               .max_num_seqs = limits.max_num_seqs,
                                               .batch_invariant = options.deterministic,
                                               .fp8_kv_cache = options.fp8_kv_cache}));

  // A forecast refuses a hopeless model at once, and keeps the tables that have an entry for each
  // position from being made for a context that the cache could never hold.
  const int wanted_model_len = options.max_model_len.value_or(spec.max_context);
  MemorySituation situation = {
      .is_host = is_host,
      .memory = model.backend->memory(),
      .pending_bytes = EstimateWeightBytes(spec, is_host ? spec.dtype : dtype),
      .block_bytes = KvBlockBytes(spec, model.backend->kv_dtype()),
      .max_num_seqs = limits.max_num_seqs,
      .max_model_len = limits.max_model_len};
  ABSL_ASSIGN_OR_RETURN(const MemoryPlan forecast, PlanMemory(options, situation));
  limits.max_model_len = forecast.max_model_len;
  situation.max_model_len = forecast.max_model_len;
  ABSL_ASSIGN_OR_RETURN(const int num_host_blocks,
                        CountHostBlocks(options, situation.block_bytes, HostMemoryBytes()));

  ABSL_RETURN_IF_ERROR(LoadDecoder(options, spec, limits, model));
  ABSL_ASSIGN_OR_RETURN(model.executor,
                        Executor::Create(spec, limits, *model.backend, *model.decoder));
  timer.End("weights");
  ABSL_RETURN_IF_ERROR(SetUpStaging(StagingBytes(options, situation, forecast.num_blocks), model));
  ABSL_ASSIGN_OR_RETURN(const MemoryPlan plan,
                        is_host ? SetUpHostCache(options, situation, model)
                                : SetUpGpuCache(options, spec, situation, model, timer));
  LOG_IF(WARNING, plan.max_model_len < wanted_model_len)
      << "The context is cut from the model's " << wanted_model_len << " tokens to the "
      << plan.max_model_len << " that the KV cache holds; --kv-cache-tokens sets its size";
  ABSL_RETURN_IF_ERROR(SetUpHostTier(num_host_blocks, model, timer));

  model.card.set_max_model_len(plan.max_model_len);
  model.scheduler_config = {.num_blocks = plan.num_blocks,
                            .max_num_seqs = limits.max_num_seqs,
                            .max_num_batched_tokens = limits.max_num_tokens,
                            .enable_prefix_caching = options.enable_prefix_caching,
                            .num_host_blocks = num_host_blocks};
  LogReady(spec, model, timer);
  return model;
}

}  // namespace baton
