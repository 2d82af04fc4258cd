#include "worker/engine/group_options.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/engine/kv_identity.h"
#include "worker/engine/startup.h"
#include "worker/model/model_spec.h"
#include "worker/model/shard.h"

namespace baton {
namespace {

template <typename Number>
std::string Describe(const std::optional<Number>& value) {
  return value ? absl::StrCat(*value) : "unset";
}

std::string Describe(bool flag) { return flag ? "on" : "off"; }

}  // namespace

absl::Status CheckGroupShape(const EngineOptions& options, int num_gpus) {
  if (options.tensor_parallel_size % options.nnodes != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--tensor-parallel-size ", options.tensor_parallel_size,
        " counts the ranks of all hosts, so it must be a multiple of --nnodes ", options.nnodes));
  }
  if (options.node_rank >= options.nnodes) {
    return absl::InvalidArgumentError(absl::StrCat("--node-rank ", options.node_rank,
                                                   " must be below --nnodes ", options.nnodes));
  }
  const int num_usable = std::max(0, num_gpus - options.device_index);
  if (num_gpus == 0 || options.gpus_per_host() <= std::max(1, num_usable)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--tensor-parallel-size ", options.tensor_parallel_size, " needs ", options.gpus_per_host(),
      " GPUs on this host, and found ", num_usable,
      options.device_index > 0 ? absl::StrCat(" from --device-index ", options.device_index) : "",
      ". Lower it, or spread the ranks with --nnodes. For a test, BATON_SHARE_GPU=1 puts them all "
      "on one GPU."));
}

absl::Status CheckGroupSize(const EngineOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(options.model_folder));
  return PlanShard(spec, 0, options.tensor_parallel_size).status();
}

EngineOptions OptionsForRank(EngineOptions options, int local_rank, int num_cores) {
  const int num_ranks = options.ranks_per_host();
  options.threads = std::max(1, (options.threads > 0 ? options.threads : num_cores) / num_ranks);
  if (options.share_gpu) {
    options.gpu_memory_utilization /= options.tensor_parallel_size;
  } else {
    options.device_index += local_rank;
  }
  return options;
}

absl::StatusOr<std::map<std::string, std::string>> GroupTerms(const EngineOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(options.model_folder));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> checkpoint, OpenWeights(options, spec));
  return std::map<std::string, std::string>{
      {"the version of Baton", BATON_VERSION},
      {"the digest of the model", ModelDigest(spec, *checkpoint)},
      {"the context in config.json", absl::StrCat(spec.max_context)},
      {"--tensor-parallel-size", absl::StrCat(options.tensor_parallel_size)},
      {"--nnodes", absl::StrCat(options.nnodes)},
      {"--dtype", std::string(NameOf(options.dtype.value_or(spec.dtype)))},
      {"--quantization", options.quantization.empty() ? "unset" : options.quantization},
      {"--cpu-experts", options.cpu_experts},
      {"--kv-cache-dtype", options.fp8_kv_cache ? "fp8" : "auto"},
      {"--kv-cache-tokens", Describe(options.kv_cache_tokens)},
      {"--max-model-len", Describe(options.max_model_len)},
      {"--max-num-seqs", Describe(options.max_num_seqs)},
      {"--max-num-batched-tokens", Describe(options.max_num_batched_tokens)},
      {"--enforce-eager", Describe(options.enforce_eager)},
      {"--deterministic", Describe(options.deterministic)},
      {"--speculative-config",
       options.speculative_config.empty() ? "unset" : options.speculative_config},
      {"--max-loras", absl::StrCat(options.num_adapter_slots())},
      {"--swap-space", absl::StrCat(options.swap_space)},
      {"--handoff-buffer-mb", Describe(options.handoff_buffer_mb)},
      {"--rank-timeout", absl::StrCat(options.rank_timeout)},
  };
}

}  // namespace baton
