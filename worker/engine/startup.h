// From options to a model, or one rank's share of it, that is ready to run steps. Called by the
// thread that creates an engine or a follower.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "kernels/backend.h"
#include "kernels/collective.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/engine/adapter_source.h"
#include "worker/engine/engine_options.h"
#include "worker/engine/executor.h"
#include "worker/model/decoder.h"
#include "worker/scheduler/drafter.h"
#include "worker/scheduler/scheduler.h"
#include "worker/transfer/handoff.h"

namespace baton {

class RankGroup;

// Members are destroyed from the last to the first, each before those that it uses.
struct LoadedModel {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Backend> host_backend;   // Null unless it runs experts beside a GPU.
  std::unique_ptr<Collective> collective;  // Null in a group of one.
  std::unique_ptr<Decoder> decoder;
  std::unique_ptr<Executor> executor;
  // Device memory through which hand-offs pass; null if they are off.
  Buffer staging;
  size_t staging_bytes = 0;
  v1::ModelCard card;                // Only rank 0 reads it.
  std::unique_ptr<Drafter> drafter;  // Only rank 0 has one, and only if it speculates.
  size_t draft_gpu_bytes = 0;        // What the back end of a draft model holds.
  // Only rank 0 has these too. It sends the others their images.
  NamedAdapters adapters;
  AdapterSource adapter_source;

  // These are the same on every rank, but for the speculation in the config.
  v1::KvIdentity identity;
  SchedulerConfig scheduler_config;
  std::vector<HeadRange> kv_heads;  // By rank.
  size_t block_bytes = 0;           // Over all layers and ranks.

  // That of the back end, with a draft model counted as used.
  MemoryInfo memory() const;
};

// The back end that the options ask for.
absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const EngineOptions& options);

// The weights that they ask for.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenWeights(const EngineOptions& options,
                                                        const ModelSpec& spec);

// Loads the weights, sizes and allocates the KV cache, and on a GPU warms up and captures graphs.
// Whatever can be refused without the weights is refused before they are read.
absl::StatusOr<LoadedModel> LoadModel(const EngineOptions& options,
                                      std::unique_ptr<Backend> backend);

// The same for a rank. All ranks call it at once, and get the cache and the context that the
// tightest of them has room for. A failure ends the group.
absl::StatusOr<LoadedModel> LoadModel(const EngineOptions& options,
                                      std::unique_ptr<Backend> backend, RankGroup& group);

}  // namespace baton
