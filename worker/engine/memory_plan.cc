#include "worker/engine/memory_plan.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/kv_layout.h"

namespace baton {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;
constexpr size_t kGiB = 1024 * kMiB;

constexpr size_t kLazyKernelBytes = 256 * kMiB;
constexpr size_t kGraphBytesPerLayer = 256 * kKiB;
constexpr int kHostMemoryDivisor = 4;
// Rather than shrink the context below this, the model is refused.
constexpr int kMinShrunkModelLen = 256;
// Bounds the block pool's host memory when a tiny model meets a large GPU.
constexpr int64_t kMaxDefaultBlocks = 1 << 20;

constexpr size_t kGpuStagingBytes = 512 * kMiB;
constexpr size_t kHostStagingBytes = 32 * kMiB;
constexpr int kCacheToStagingRatio = 8;
constexpr size_t kFewestStagingBlocks = 4;

size_t SubtractOrZero(size_t from, size_t amount) { return from - std::min(from, amount); }

absl::Status DoesNotFit(const EngineOptions& options, const MemorySituation& situation,
                        int64_t num_tokens) {
  const MemoryInfo& memory = situation.memory;
  const size_t available = AvailableBytes(options, situation);
  const size_t held = situation.is_host ? 0 : memory.used_bytes;
  const size_t cache_bytes = CeilDiv<int64_t>(num_tokens, kBlockSize) * situation.block_bytes;

  std::string source = "of host memory is free";
  std::string remedy = "free some memory";
  if (!situation.is_host && available == memory.free_bytes) {
    source = absl::StrFormat("of the GPU's %s is left by other processes",
                             FormatBytes(memory.total_bytes));
    remedy = "stop them";
  } else if (!situation.is_host) {
    source = absl::StrFormat("is allowed (%g of the GPU's %s)", options.gpu_memory_utilization,
                             FormatBytes(memory.total_bytes));
    remedy = "raise --gpu-memory-utilization";
  }
  std::string alternative = "choose a smaller model";
  if (situation.pending_bytes < available) {
    alternative = options.kv_cache_tokens ? "lower --kv-cache-tokens"
                  : options.max_model_len ? "lower --max-model-len"
                                          : "lower --max-num-batched-tokens and --max-num-seqs";
  }
  const size_t allowed =
      available == memory.free_bytes ? held + available : GpuMemoryLimit(options, memory);
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the model does not fit: it needs %s, of which %s is KV cache for %d tokens, but only %s %s; "
      "%s, or %s",
      FormatBytes(held + situation.pending_bytes + cache_bytes), FormatBytes(cache_bytes),
      num_tokens, FormatBytes(allowed), source, remedy, alternative));
}

}  // namespace

size_t GpuMemoryLimit(const EngineOptions& options, const MemoryInfo& memory) {
  return static_cast<size_t>(options.gpu_memory_utilization *
                             static_cast<double>(memory.total_bytes));
}

size_t AvailableBytes(const EngineOptions& options, const MemorySituation& situation) {
  const MemoryInfo& memory = situation.memory;
  if (situation.is_host) return memory.free_bytes;
  return std::min(memory.free_bytes,
                  SubtractOrZero(GpuMemoryLimit(options, memory), memory.used_bytes));
}

size_t GpuReserveBytes(int num_graphs, int num_layers) {
  return kLazyKernelBytes + kGraphBytesPerLayer * num_graphs * num_layers;
}

absl::StatusOr<MemoryPlan> PlanMemory(const EngineOptions& options,
                                      const MemorySituation& situation) {
  const int required_len =
      options.max_model_len.value_or(std::min(situation.max_model_len, kMinShrunkModelLen));
  const int64_t required_tokens = options.kv_cache_tokens.value_or(required_len);
  const size_t room = SubtractOrZero(AvailableBytes(options, situation), situation.pending_bytes);
  const auto blocks_that_fit = static_cast<int64_t>(room / situation.block_bytes);
  int64_t num_blocks = CeilDiv<int64_t>(required_tokens, kBlockSize);
  if (num_blocks > blocks_that_fit) return DoesNotFit(options, situation, required_tokens);

  if (!options.kv_cache_tokens) {
    const int64_t fillable =
        situation.max_num_seqs * CeilDiv<int64_t>(situation.max_model_len, kBlockSize);
    const int64_t wanted = situation.is_host
                               ? std::min(blocks_that_fit / kHostMemoryDivisor, fillable)
                               : blocks_that_fit;
    num_blocks = std::max(num_blocks, std::min(wanted, kMaxDefaultBlocks));
  }
  const int64_t capacity = num_blocks * kBlockSize;
  if (options.max_model_len && *options.max_model_len > capacity) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--kv-cache-tokens ", required_tokens, " cannot hold one sequence of --max-model-len ",
        *options.max_model_len, "; raise the first or lower the second"));
  }
  return MemoryPlan{
      .num_blocks = static_cast<int>(num_blocks),
      .max_model_len = static_cast<int>(std::min<int64_t>(situation.max_model_len, capacity))};
}

size_t StagingBytes(const EngineOptions& options, const MemorySituation& situation,
                    int num_blocks) {
  if (options.handoff_buffer_mb == 0) return 0;
  const size_t share = num_blocks * situation.block_bytes / kCacheToStagingRatio;
  size_t bytes = situation.is_host ? kHostStagingBytes : std::min(kGpuStagingBytes, share);
  if (options.handoff_buffer_mb) bytes = *options.handoff_buffer_mb * kMiB;
  return std::max(bytes / situation.block_bytes, kFewestStagingBlocks) * situation.block_bytes;
}

absl::StatusOr<int> CountHostBlocks(const EngineOptions& options, size_t block_bytes,
                                    size_t host_memory_bytes) {
  if (options.swap_space == 0) return 0;
  const double bytes = options.swap_space * kGiB;
  if (bytes >= static_cast<double>(block_bytes) && bytes < static_cast<double>(host_memory_bytes)) {
    return static_cast<int>(std::min<size_t>(static_cast<size_t>(bytes) / block_bytes,
                                             std::numeric_limits<int>::max()));
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "--swap-space must be 0, or from one KV block (%d bytes) to below the host's %s, not %g GiB",
      block_bytes, FormatBytes(host_memory_bytes), options.swap_space));
}

std::string FormatBytes(size_t bytes) {
  const auto value = static_cast<double>(bytes);
  return bytes >= kGiB ? absl::StrFormat("%.2f GiB", value / kGiB)
                       : absl::StrFormat("%.1f MiB", value / kMiB);
}

}  // namespace baton
