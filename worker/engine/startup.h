// From options to a model that is ready to run steps. Called by the thread that creates an engine.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "kernels/backend.h"
#include "worker/engine/engine_options.h"
#include "worker/engine/executor.h"
#include "worker/model/decoder.h"
#include "worker/scheduler/scheduler.h"

namespace baton {

// Members are destroyed from the last to the first, each before those that it uses.
struct LoadedModel {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Decoder> decoder;
  std::unique_ptr<Executor> executor;
  // Device memory through which hand-offs pass; null if they are off.
  Buffer staging;
  size_t staging_bytes = 0;
  v1::ModelCard card;
  v1::KvIdentity identity;
  SchedulerConfig scheduler_config;
};

// The back end that the options ask for.
absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const EngineOptions& options);

// Loads the weights, sizes and allocates the KV cache, and on a GPU warms up and captures graphs.
// Whatever can be refused without the weights is refused before they are read.
absl::StatusOr<LoadedModel> LoadModel(const EngineOptions& options,
                                      std::unique_ptr<Backend> backend);

}  // namespace baton
