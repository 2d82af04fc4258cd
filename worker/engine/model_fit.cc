#include "worker/engine/model_fit.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "worker/engine/executor.h"
#include "worker/model/weights.h"

namespace baton {
namespace {

// What `auto` leaves room for, unless a flag sets the cache or the context.
constexpr int kAutoCacheTokens = 16384;
// It also leaves these for what libraries and kernels take, and for padding in the weights.
constexpr size_t kAutoMarginBytes = size_t{512} << 20;
constexpr int kAutoPaddingDivisor = 50;

// The large buffers that steps on a GPU are sure to need.
size_t StepBytes(const FitQuestion& question) {
  if (question.situation.is_host) return 0;
  const ModelSpec spec = LocalSpec(question.spec, question.shard);
  const DecoderLimits& limits = question.limits;
  const size_t width = std::max(spec.intermediate_size, spec.mixture.shared_width);
  const size_t per_token =
      3 * spec.hidden_size + spec.qkv_size() + spec.attended_size() + (2 + spec.gated()) * width;
  // Sampling's scratch is as large as the logits.
  const size_t per_sequence = 2 * sizeof(float) * spec.vocab_size;
  return limits.max_num_tokens * per_token * SizeOf(question.dtype) +
         limits.max_num_seqs * per_sequence +
         GpuReserveBytes(CountGraphs(question.options, limits), spec.num_layers());
}

// What `auto` sets aside besides that.
size_t SlackBytes(const FitQuestion& question) {
  const EngineOptions& options = question.options;
  const ModelSpec& spec = question.spec;
  const DecoderLimits& limits = question.limits;
  const MemorySituation& situation = question.situation;
  const int64_t cache_tokens = options.kv_cache_tokens.value_or(
      options.max_model_len.value_or(std::min(limits.max_model_len, kAutoCacheTokens)));
  const auto num_blocks = static_cast<int>(CeilDiv<int64_t>(cache_tokens, kBlockSize));
  const size_t num_routes = size_t{1} * limits.max_num_tokens * spec.mixture.rule.top_k;
  // The token table and RoPE's.
  const size_t per_position = sizeof(float) * (limits.max_num_seqs + spec.rope.rotary_dim());
  return num_blocks * situation.block_bytes + StagingBytes(options, situation, num_blocks) +
         num_routes * (spec.hidden_size + spec.mixture.expert_width) * SizeOf(question.dtype) +
         per_position * limits.max_model_len + kAutoMarginBytes;
}

absl::StatusOr<size_t> DeviceBytes(const FitQuestion& question) {
  const auto dtype = question.situation.is_host ? std::nullopt : std::optional(question.dtype);
  ABSL_ASSIGN_OR_RETURN(
      const size_t weight_bytes,
      ForecastWeightBytes(question.spec, question.checkpoint, question.shard, dtype));
  return weight_bytes + StepBytes(question);
}

// The fewest of the rank's experts that must leave the device, where each takes `expert_bytes`.
int FewestOnHost(const FitQuestion& question, size_t device_bytes, size_t expert_bytes) {
  const size_t available = AvailableBytes(question.options, question.situation);
  const size_t slack = SlackBytes(question);
  int count = 0;
  for (; count < question.shard.experts.count; ++count, device_bytes -= expert_bytes) {
    if (device_bytes + device_bytes / kAutoPaddingDivisor + slack <= available) break;
  }
  return count;
}

// Over the whole group.
absl::StatusOr<int> CountHostExperts(const FitQuestion& question, const std::string& choice,
                                     size_t device_bytes, size_t expert_bytes) {
  const int num_experts = question.spec.mixture.rule.num_experts;
  if (choice == "all") return num_experts;
  if (choice == "auto") {
    return question.shard.size * FewestOnHost(question, device_bytes, expert_bytes);
  }
  if (int count = 0; absl::SimpleAtoi(choice, &count) && count >= 0 && count <= num_experts) {
    return count;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--cpu-experts must be all, auto or from 0 to the ", num_experts,
                   " experts of a layer, not ", choice));
}

absl::StatusOr<Fit> PlaceExperts(const FitQuestion& question, const std::string& choice) {
  Fit fit = {.shard = question.shard};
  ABSL_ASSIGN_OR_RETURN(fit.pending_bytes, DeviceBytes(question));
  if (choice == "0") return fit;
  if (!question.spec.has_experts()) {
    if (choice == "auto") return fit;
    return absl::InvalidArgumentError(absl::StrCat("--cpu-experts ", choice,
                                                   " needs a model with experts, and ",
                                                   question.spec.architecture, " has none"));
  }
  ABSL_ASSIGN_OR_RETURN(const size_t expert_bytes,
                        ForecastExpertBytes(question.spec, question.checkpoint, question.dtype));
  ABSL_ASSIGN_OR_RETURN(const int count,
                        CountHostExperts(question, choice, fit.pending_bytes, expert_bytes));
  if (question.situation.is_host) return fit;  // They are all on the CPU as it is.
  fit.shard = WithHostExperts(fit.shard, count);
  const int own = fit.shard.host_experts.count;
  fit.pending_bytes -= own * expert_bytes;

  ABSL_ASSIGN_OR_RETURN(const size_t stored_bytes,
                        ForecastExpertBytes(question.spec, question.checkpoint, std::nullopt));
  if (own * stored_bytes <= question.free_host_bytes) return fit;
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the model does not fit: %d experts of each layer need %s on the CPU, but only %s of host "
      "memory is free; free some memory, or choose a smaller model",
      own, FormatBytes(own * stored_bytes), FormatBytes(question.free_host_bytes)));
}

absl::StatusOr<Fit> TryFit(const FitQuestion& question, const std::string& choice) {
  ABSL_ASSIGN_OR_RETURN(const Fit fit, PlaceExperts(question, choice));
  MemorySituation situation = question.situation;
  situation.pending_bytes = fit.pending_bytes;
  ABSL_RETURN_IF_ERROR(PlanMemory(question.options, situation).status());
  return fit;
}

// Rank 0 has the largest share.
std::optional<int> SmallestGroupThatFits(FitQuestion question) {
  for (int size = 2 * question.shard.size; size <= kMaxRanks; size *= 2) {
    const absl::StatusOr<Shard> shard = PlanShard(question.spec, 0, size);
    if (!shard.ok()) break;
    question.shard = *shard;
    question.situation.block_bytes =
        KvBlockBytes(LocalSpec(question.spec, *shard), question.kv_dtype);
    if (TryFit(question, question.options.cpu_experts).ok()) return size;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Fit> FitModel(const FitQuestion& question) {
  absl::StatusOr<Fit> fit = TryFit(question, question.options.cpu_experts);
  if (!absl::IsResourceExhausted(fit.status()) || question.situation.is_host) return fit;
  std::vector<std::string> remedies;
  if (TryFit(question, "auto").ok()) remedies.emplace_back("--cpu-experts auto");
  if (const std::optional<int> size = SmallestGroupThatFits(question)) {
    remedies.push_back(absl::StrCat("--tensor-parallel-size ", *size, " on as many such GPUs"));
  }
  if (remedies.empty()) return fit;
  return absl::ResourceExhaustedError(absl::StrCat(fit.status().message(), ". It would fit with ",
                                                   absl::StrJoin(remedies, ", or with ")));
}

}  // namespace baton
