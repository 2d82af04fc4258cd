// Decides, before any weight is read, whether a model fits a rank's device and which of its experts
// go to the CPU. Safe from any thread.
#pragma once

#include <cstddef>

#include "absl/status/statusor.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/engine/engine_options.h"
#include "worker/engine/memory_plan.h"
#include "worker/model/model_spec.h"
#include "worker/model/shapes.h"
#include "worker/model/shard.h"

namespace baton {

struct FitQuestion {
  const EngineOptions& options;
  const ModelSpec& spec;  // The whole model's.
  const Checkpoint& checkpoint;
  Shard shard;  // With all its experts on the device.
  DecoderLimits limits;
  DType dtype = DType::kBF16;  // As in OpShapes.
  DType kv_dtype = DType::kBF16;
  MemorySituation situation;   // With nothing pending.
  size_t free_host_bytes = 0;  // This rank's part of them.
};

struct Fit {
  Shard shard;
  // What the device will hold at the least, besides the KV cache.
  size_t pending_bytes = 0;
};

// Follows --cpu-experts. A refusal says what is needed, what there is, and with which flags the
// model would fit.
absl::StatusOr<Fit> FitModel(const FitQuestion& question);

}  // namespace baton
