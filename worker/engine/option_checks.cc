#include "worker/engine/option_checks.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string_view>
#include <system_error>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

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

}  // namespace

absl::Status CheckThreads(const EngineOptions& options) {
  return CheckRange("--threads", options.threads, 0, kMaxThreads);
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
  if (options.enable_lora && options.num_adapter_slots() == 0) {
    return absl::InvalidArgumentError("--enable-lora needs --lora-modules or --lora-dir");
  }
  ABSL_RETURN_IF_ERROR(CheckRange("--max-loras", options.max_loras, 1, kMaxNumSeqs));
  ABSL_RETURN_IF_ERROR(CheckRange("--max-lora-rank", options.max_lora_rank, 1, kMaxAdapterRank));
  ABSL_RETURN_IF_ERROR(CheckSeconds("--handoff-timeout", options.handoff_timeout));
  ABSL_RETURN_IF_ERROR(CheckSeconds("--step-timeout", options.step_timeout));
  ABSL_RETURN_IF_ERROR(CheckSeconds("--grammar-timeout", options.grammar_timeout));
  ABSL_RETURN_IF_ERROR(CheckSeconds("--rank-timeout", options.rank_timeout));
  if (options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--gpu-memory-utilization must be above 0 and at most 1, not ",
                   options.gpu_memory_utilization));
}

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

}  // namespace baton
