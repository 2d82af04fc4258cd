#include "worker/engine/startup.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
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
#include "kernels/cpu/host.h"
#include "kernels/cuda_loader.h"
#include "worker/checkpoint/model_card.h"
#include "worker/engine/kv_identity.h"
#include "worker/engine/memory_plan.h"
#include "worker/engine/model_drafter.h"
#include "worker/engine/model_fit.h"
#include "worker/engine/option_checks.h"
#include "worker/engine/speculative_config.h"
#include "worker/engine/step_watch.h"
#include "worker/group/rank_group.h"
#include "worker/model/model_spec.h"
#include "worker/model/rope.h"
#include "worker/model/shapes.h"
#include "worker/model/shard.h"
#include "worker/scheduler/ngram_drafter.h"

namespace baton {
namespace {

// The rows of logits that a step with drafts may have, however few --max-num-seqs allows.
constexpr int kMinSpeculativeRows = 64;
// See SpeculationConfig. A GPU's arithmetic would allow more, but each row also reads its KV.
constexpr double kCpuTokensPerWeightRead = 8;
constexpr double kGpuTokensPerWeightRead = 64;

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

size_t HostMemoryBytes() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

// The phases of one rank's start-up. Ranks take the same path through them, since each exchange
// and each collective needs them all.
class Loader {
 public:
  Loader(const EngineOptions& options, RankGroup& group, LoadedModel& model)
      : options_(options),
        group_(group),
        model_(model),
        backend_(*model.backend),
        is_host_(backend_.device().is_host) {}

  absl::Status Run();

 private:
  absl::Status Prepare();
  absl::Status LoadAdapters();
  absl::Status LoadDrafter();
  SpeculationConfig ConfigureSpeculation() const;
  absl::Status DivideKvHeads();
  absl::Status Forecast();
  absl::Status JoinCollective();
  absl::Status LoadWeights();
  absl::Status SetUpGpuCache();
  absl::Status SetUpHostCache();
  OpShapes Shapes() const;
  void MeasureMemory();
  // Reads the device's memory, and sets plan_ to what every rank has room for.
  absl::Status AgreeOnMemory(size_t pending_bytes);
  void LogReady() const;

  const EngineOptions& options_;
  RankGroup& group_;
  LoadedModel& model_;
  Backend& backend_;
  const bool is_host_;
  PhaseTimer timer_;

  ModelSpec spec_;
  Shard shard_;
  ModelSpec local_spec_;
  DType dtype_ = DType::kBF16;
  std::unique_ptr<Checkpoint> checkpoint_;
  SpeculativeOptions speculative_;
  size_t draft_weight_bytes_ = 0;
  int max_num_seqs_ = 0;  // Those of limits_ have room for drafted tokens too.
  DecoderLimits limits_;
  MemorySituation situation_;
  MemoryPlan plan_;
};

absl::Status Loader::Run() {
  ABSL_RETURN_IF_ERROR(Prepare());
  ABSL_RETURN_IF_ERROR(LoadAdapters());
  ABSL_RETURN_IF_ERROR(LoadDrafter());
  ABSL_RETURN_IF_ERROR(DivideKvHeads());
  ABSL_RETURN_IF_ERROR(Forecast());
  ABSL_ASSIGN_OR_RETURN(
      const int num_host_blocks,
      CountHostBlocks(options_, model_.block_bytes, HostMemoryBytes() * options_.nnodes));
  ABSL_RETURN_IF_ERROR(JoinCollective());
  ABSL_RETURN_IF_ERROR(LoadWeights());
  ABSL_RETURN_IF_ERROR(is_host_ ? SetUpHostCache() : SetUpGpuCache());
  if (num_host_blocks > 0) {
    ABSL_RETURN_IF_ERROR(model_.executor->AllocateHostTier(num_host_blocks))
        << "lower --swap-space";
    timer_.End("host tier");
  }

  model_.card.set_max_model_len(plan_.max_model_len);
  model_.scheduler_config = {.num_blocks = plan_.num_blocks,
                             .max_num_seqs = max_num_seqs_,
                             .max_num_batched_tokens = limits_.max_num_tokens,
                             .enable_prefix_caching = options_.enable_prefix_caching,
                             .num_host_blocks = num_host_blocks,
                             .speculation = ConfigureSpeculation(),
                             .num_adapter_slots = limits_.max_adapters};
  LogReady();
  return absl::OkStatus();
}

absl::Status Loader::Prepare() {
  if (options_.tensor_parallel_size != group_.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("--tensor-parallel-size ", options_.tensor_parallel_size,
                     " needs as many ranks, and there are ", group_.size()));
  }
  ABSL_ASSIGN_OR_RETURN(spec_, ReadModelSpec(options_.model_folder));
  ABSL_RETURN_IF_ERROR(CheckOptions(options_, spec_));
  const int whole_context = spec_.max_context;
  FitRopeToContext(options_.max_model_len, spec_);
  LOG_IF(INFO, spec_.max_context < whole_context && !options_.max_model_len)
      << "The context is the " << spec_.max_context << " tokens of LongRoPE's short factors; a "
      << "longer --max-model-len, up to " << whole_context << ", selects the long ones";
  ABSL_ASSIGN_OR_RETURN(shard_, PlanShard(spec_, group_.rank(), group_.size()));
  local_spec_ = LocalSpec(spec_, shard_);
  ABSL_ASSIGN_OR_RETURN(limits_, ChooseLimits(options_, spec_, is_host_));
  ABSL_ASSIGN_OR_RETURN(speculative_, ParseSpeculativeConfig(options_.speculative_config));
  limits_.batch_invariant = options_.deterministic;
  max_num_seqs_ = limits_.max_num_seqs;
  const int wanted_rows = max_num_seqs_ * (1 + speculative_.num_speculative_tokens);
  limits_.max_num_seqs =
      std::max(max_num_seqs_, std::min({wanted_rows, kMinSpeculativeRows, limits_.max_num_tokens}));
  ABSL_ASSIGN_OR_RETURN(dtype_, ChooseDType(options_, spec_, is_host_));
  if (group_.rank() == 0) {
    const ModelCardOverrides overrides = {.name = ServedName(options_),
                                          .max_model_len = limits_.max_model_len,
                                          .chat_template = options_.chat_template,
                                          .vocab_size = spec_.vocab_size};
    ABSL_ASSIGN_OR_RETURN(model_.card, ReadModelCard(options_.model_folder, overrides));
  }
  ABSL_RETURN_IF_ERROR(backend_.Prepare(Shapes()));
  ABSL_ASSIGN_OR_RETURN(checkpoint_, OpenWeights(options_, spec_));
  model_.identity = MakeKvIdentity(spec_, *checkpoint_, backend_.kv_dtype());
  return absl::OkStatus();
}

OpShapes Loader::Shapes() const {
  OpShapes shapes = OpShapesOf(local_spec_, limits_, dtype_);
  shapes.fp8_kv_cache = options_.fp8_kv_cache;
  return shapes;
}

absl::Status Loader::LoadAdapters() {
  limits_.max_adapters = options_.num_adapter_slots();
  if (limits_.max_adapters == 0) return absl::OkStatus();
  AdapterTarget target = {.spec = spec_,
                          .group_size = group_.size(),
                          .dtype = backend_.activation_dtype(),
                          .max_rank = options_.max_lora_rank.value_or(kMaxAdapterRank)};
  int max_rank = options_.max_lora_rank.value_or(kAdapterRankStep);
  if (group_.rank() == 0) {
    ABSL_ASSIGN_OR_RETURN(model_.adapters, LoadListedAdapters(options_, target));
    for (const auto& [name, named] : model_.adapters) {
      max_rank = std::max(max_rank, named.adapter->rank);
    }
  }
  ABSL_ASSIGN_OR_RETURN(target.max_rank,
                        group_.Least(group_.rank() == 0 ? max_rank : kMaxAdapterRank));
  limits_.max_adapter_rank = RoundUp(target.max_rank, kAdapterRankStep);
  model_.adapter_source = {options_.lora_dir, std::move(target)};
  timer_.End("adapters");
  return absl::OkStatus();
}

// Before any memory is measured, so that the KV cache gets only what a draft model leaves.
absl::Status Loader::LoadDrafter() {
  if (speculative_.num_speculative_tokens == 0 || group_.rank() > 0) return absl::OkStatus();
  if (speculative_.model.empty()) {
    model_.drafter = std::make_unique<NgramDrafter>(speculative_.prompt_lookup_min,
                                                    speculative_.prompt_lookup_max);
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<ModelDrafter> drafter,
                        ModelDrafter::Load(options_, spec_.vocab_size, limits_),
                        _.SetPrepend() << "the draft model of --speculative-config: ");
  draft_weight_bytes_ = drafter->weight_bytes();
  model_.draft_gpu_bytes = drafter->gpu_bytes();
  model_.drafter = std::move(drafter);
  timer_.End("draft model");
  return absl::OkStatus();
}

SpeculationConfig Loader::ConfigureSpeculation() const {
  if (model_.drafter == nullptr) return {};
  const SpeculationConfig config = {
      .drafter = model_.drafter.get(),
      .max_draft_tokens = speculative_.num_speculative_tokens,
      .max_num_rows = limits_.max_num_seqs,
      .max_batch_size = speculative_.disable_by_batch_size.value_or(max_num_seqs_),
      .tokens_per_weight_read = is_host_ ? kCpuTokensPerWeightRead : kGpuTokensPerWeightRead,
      .draft_cost = static_cast<double>(draft_weight_bytes_) /
                    static_cast<double>(model_.decoder->weight_bytes() +
                                        model_.decoder->host_weight_bytes())};
  LOG_IF(WARNING, config.BreakEven(1) > DraftRecord::kInitialChance)
      << "The draft model of --speculative-config is too large to pay, and will not be used";
  return config;
}

absl::Status Loader::DivideKvHeads() {
  for (int rank = 0; rank < group_.size(); ++rank) {
    ABSL_ASSIGN_OR_RETURN(const Shard shard, PlanShard(spec_, rank, group_.size()));
    model_.kv_heads.push_back({shard.kv_heads.first, shard.kv_heads.count});
    model_.block_bytes += KvBlockBytes(LocalSpec(spec_, shard), backend_.kv_dtype());
  }
  return absl::OkStatus();
}

// Refuses a hopeless model at once, and keeps the tables that have an entry for each position from
// being made for a context that the cache could never hold.
absl::Status Loader::Forecast() {
  situation_ = {.is_host = is_host_,
                .block_bytes = KvBlockBytes(local_spec_, backend_.kv_dtype()),
                .max_num_seqs = max_num_seqs_,
                .max_model_len = limits_.max_model_len};
  MeasureMemory();
  ABSL_ASSIGN_OR_RETURN(
      const Fit fit,
      FitModel({.options = options_,
                .spec = spec_,
                .checkpoint = *checkpoint_,
                .shard = shard_,
                .limits = limits_,
                .dtype = dtype_,
                .kv_dtype = backend_.kv_dtype(),
                .situation = situation_,
                .free_host_bytes = cpu::ReadHostMemory().free_bytes / options_.ranks_per_host()}));
  shard_ = fit.shard;
  ABSL_RETURN_IF_ERROR(AgreeOnMemory(fit.pending_bytes));
  limits_.max_model_len = plan_.max_model_len;
  situation_.max_model_len = plan_.max_model_len;
  return absl::OkStatus();
}

void Loader::MeasureMemory() {
  situation_.memory = model_.memory();
  if (is_host_ || options_.share_gpu) situation_.memory.free_bytes /= options_.ranks_per_host();
}

absl::Status Loader::AgreeOnMemory(size_t pending_bytes) {
  MeasureMemory();
  situation_.pending_bytes = pending_bytes;
  ABSL_ASSIGN_OR_RETURN(const MemoryPlan own, PlanMemory(options_, situation_));
  ABSL_ASSIGN_OR_RETURN(plan_.num_blocks, group_.Least(own.num_blocks));
  ABSL_ASSIGN_OR_RETURN(plan_.max_model_len, group_.Least(own.max_model_len));
  return absl::OkStatus();
}

// Before the weights load, so that a network that does not work shows at once.
absl::Status Loader::JoinCollective() {
  if (group_.size() == 1) return absl::OkStatus();
  // Each rank samples for itself, and only equal devices are sure to draw equal tokens.
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> devices,
                        group_.Exchange(is_host_ ? "CPU" : backend_.device().name));
  if (devices[group_.rank()] != devices.front()) {
    return absl::FailedPreconditionError(absl::StrCat("its device is ", devices[group_.rank()],
                                                      ", and that of rank 0 ", devices.front()));
  }

  // The engine's watchdog ends a stuck step, since it alone can tell one from a paused process.
  CollectiveOptions options = {
      .rank = group_.rank(), .size = group_.size(), .op_timeout = std::chrono::days(14)};
  if (group_.rank() == 0) {
    ABSL_ASSIGN_OR_RETURN(model_.collective, backend_.CreateCollective(options));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> ids,
                        group_.Exchange(group_.rank() == 0 ? model_.collective->id() : ""));
  if (group_.rank() > 0) {
    options.id = ids.front();
    ABSL_ASSIGN_OR_RETURN(model_.collective, backend_.CreateCollective(options));
  }
  ABSL_RETURN_IF_ERROR(model_.collective->Join(kGroupStartTimeout));
  timer_.End("joining");
  return absl::OkStatus();
}

absl::Status Loader::LoadWeights() {
  if (shard_.host_experts.count > 0) {
    model_.host_backend = CreateSynchronousCpuBackend(options_.threads);
    ABSL_RETURN_IF_ERROR(model_.host_backend->Prepare(Shapes()));
  }
  ABSL_ASSIGN_OR_RETURN(model_.decoder,
                        Decoder::Load(spec_, *checkpoint_, backend_, limits_, shard_,
                                      model_.collective.get(), model_.host_backend.get()));
  checkpoint_.reset();  // Gives its mapped pages back.
  ABSL_ASSIGN_OR_RETURN(model_.executor,
                        Executor::Create(local_spec_, limits_, backend_, *model_.decoder));
  // Before the cache is sized, so that the cache gets only what it leaves.
  model_.staging_bytes = StagingBytes(options_, situation_, plan_.num_blocks);
  if (model_.staging_bytes > 0) {
    ABSL_ASSIGN_OR_RETURN(model_.staging, backend_.Allocate(model_.staging_bytes),
                          _ << "lower --handoff-buffer-mb");
  }
  // Ranks that share memory must not measure it while another still loads.
  ABSL_RETURN_IF_ERROR(group_.Exchange("").status());
  timer_.End("weights");
  return absl::OkStatus();
}

// Graphs hold the cache's address, so they can only be captured once it has been sized. All else
// takes its memory first, by running on a cache of one block; the graphs get a reserve.
absl::Status Loader::SetUpGpuCache() {
  Watchdog watchdog(kGroupStartTimeout, [this] {
    group_.End(absl::DeadlineExceededError("the warm-up is stuck in a collective"));
  });
  if (group_.size() > 1) watchdog.Arm();
  Executor& executor = *model_.executor;
  ABSL_RETURN_IF_ERROR(executor.AllocateKvCache(1));
  model_.decoder->PauseHostExperts(true);
  executor.WarmUpPrefill();
  executor.WarmUpDecode();
  timer_.End("warm-up");

  const int num_graphs = CountGraphs(options_, limits_);
  ABSL_RETURN_IF_ERROR(AgreeOnMemory(GpuReserveBytes(num_graphs, spec_.num_layers())));
  ABSL_RETURN_IF_ERROR(executor.AllocateKvCache(plan_.num_blocks));
  timer_.End("KV cache");
  if (num_graphs > 0) {
    executor.CaptureGraphs();
    timer_.End(absl::StrCat(num_graphs, " graphs"));
  }
  model_.decoder->PauseHostExperts(false);
  if (model_.collective != nullptr) {
    ABSL_RETURN_IF_ERROR(model_.collective->status());
  }

  // The driver does not say which of the ranks on one GPU holds what.
  const MemoryInfo memory = model_.memory();
  const size_t limit = GpuMemoryLimit(options_, memory);
  if (memory.used_bytes <= limit || (options_.share_gpu && group_.size() > 1)) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrFormat(
      "with its graphs the worker holds %s, over the %s that --gpu-memory-utilization allows; "
      "pass --enforce-eager, or a --kv-cache-tokens below %d",
      FormatBytes(memory.used_bytes), FormatBytes(limit), plan_.num_blocks * kBlockSize));
}

// The CPU has no kernels to load and no launches to save, so it needs no warm-up and no graphs.
absl::Status Loader::SetUpHostCache() {
  // Untouched memory still counts as free.
  ABSL_RETURN_IF_ERROR(AgreeOnMemory(model_.staging_bytes));
  return model_.executor->AllocateKvCache(plan_.num_blocks);
}

void Loader::LogReady() const {
  const std::string rank =
      group_.size() == 1 ? "" : absl::StrCat("Rank ", group_.rank(), " of ", group_.size(), ": ");
  LOG(INFO) << rank << "Loaded " << spec_.architecture << " on " << backend_.device().name << " in "
            << NameOf(backend_.activation_dtype()) << ": " << timer_.summary();
  LOG(INFO) << rank << "Weights take " << FormatBytes(model_.decoder->weight_bytes())
            << ", the KV cache " << FormatBytes(plan_.num_blocks * situation_.block_bytes)
            << " for " << plan_.num_blocks * kBlockSize << " tokens; up to " << max_num_seqs_
            << " sequences of " << plan_.max_model_len << " tokens, " << limits_.max_num_tokens
            << " tokens a step";
  if (model_.host_backend != nullptr) {
    LOG(INFO) << rank << shard_.host_experts.count << " of "
              << shard_.experts.count + shard_.host_experts.count
              << " experts in each layer run on the " << model_.host_backend->device().name
              << ", where they take " << FormatBytes(model_.decoder->host_weight_bytes());
  }
  if (group_.rank() > 0) return;
  const int wanted_model_len = options_.max_model_len.value_or(spec_.max_context);
  LOG_IF(WARNING, plan_.max_model_len < wanted_model_len)
      << "The context is cut from the model's " << wanted_model_len << " tokens to the "
      << plan_.max_model_len << " that the KV cache holds; --kv-cache-tokens sets its size";
  const int64_t num_host_blocks = model_.scheduler_config.num_host_blocks;
  LOG_IF(INFO, num_host_blocks > 0)
      << "The host tier holds " << num_host_blocks * kBlockSize << " tokens";
}

}  // namespace

// Each back end counts the runtime's memory, which is there only once.
MemoryInfo LoadedModel::memory() const {
  MemoryInfo info = backend->memory();
  if (draft_gpu_bytes == 0) return info;
  info.used_bytes = std::min(info.used_bytes + draft_gpu_bytes, info.total_bytes - info.free_bytes);
  return info;
}

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const EngineOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckThreads(options));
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

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenWeights(const EngineOptions& options,
                                                        const ModelSpec& spec) {
  return OpenCheckpoint(options.model_folder, {.dummy = options.load_format == LoadFormat::kDummy,
                                               .quantization = options.quantization,
                                               .dtype = spec.dtype});
}

absl::StatusOr<LoadedModel> LoadModel(const EngineOptions& options,
                                      std::unique_ptr<Backend> backend) {
  RankGroup alone;
  return LoadModel(options, std::move(backend), alone);
}

absl::StatusOr<LoadedModel> LoadModel(const EngineOptions& options,
                                      std::unique_ptr<Backend> backend, RankGroup& group) {
  LoadedModel model = {.backend = std::move(backend)};
  absl::Status status = Loader(options, group, model).Run();
  if (status.ok()) return model;
  // Before the collective is destroyed, which may wait for the other ranks.
  group.End(status);
  return status;
}

}  // namespace baton
