// Decides how large the KV cache is, and so how long a sequence may be. Pure arithmetic.
#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/engine/engine_options.h"

namespace baton {

// The device as it is now, and what is still to come.
struct MemorySituation {
  bool is_host = false;
  MemoryInfo memory;
  // What will be allocated besides the cache.
  size_t pending_bytes = 0;
  size_t block_bytes = 0;  // Over all layers.
  int max_num_seqs = 0;
  // The longest sequence to serve if memory allows.
  int max_model_len = 0;
};

struct MemoryPlan {
  int num_blocks = 0;
  // Shorter than was asked only if --max-model-len is unset. One such sequence always fits.
  int max_model_len = 0;
};

// The most that the process may hold on a GPU.
size_t GpuMemoryLimit(const EngineOptions& options, const MemoryInfo& memory);

// What the process may still allocate.
size_t AvailableBytes(const EngineOptions& options, const MemorySituation& situation);

// What a GPU takes after the cache has been sized: the graphs, and the kernels that libraries load
// when they first meet a shape.
size_t GpuReserveBytes(int num_graphs, int num_layers);

// On a GPU the cache takes all that the limit and the free memory leave. On the host, which other
// programs share, it takes a quarter of the free memory, but no more than max_num_seqs can fill.
// --kv-cache-tokens overrides both. A refusal says what is needed, what there is, and which flag to
// change.
absl::StatusOr<MemoryPlan> PlanMemory(const EngineOptions& options,
                                      const MemorySituation& situation);

// The size of the buffer through which hand-offs pass, in whole blocks; 0 if they are off. Unless
// --handoff-buffer-mb sets it, it is 32 MiB on the host, and on a GPU 512 MiB but at most an eighth
// of the cache. It holds a few blocks in any case.
size_t StagingBytes(const EngineOptions& options, const MemorySituation& situation, int num_blocks);

// How many blocks --swap-space holds. Refuses less than one, and more than the host has memory for.
absl::StatusOr<int> CountHostBlocks(const EngineOptions& options, size_t block_bytes,
                                    size_t host_memory_bytes);

// Such as "14.96 GiB" or "1.5 MiB".
std::string FormatBytes(size_t bytes);

}  // namespace baton
