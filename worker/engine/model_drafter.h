// Drafts with a small model of the same vocabulary, on a back end of its own.
//
// It samples with each sequence's own parameters and noise, so it tends to draw what the large
// model will. All that it keeps is a prefix cache: sequences may come, go and move without telling
// it.
//
// Called by the engine's thread, which it keeps until the drafts are ready.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "worker/engine/engine_options.h"
#include "worker/engine/startup.h"
#include "worker/model/decoder.h"
#include "worker/scheduler/drafter.h"
#include "worker/scheduler/scheduler.h"

namespace baton {

class ModelDrafter final : public Drafter {
 public:
  // Loads options.draft_model_folder. The arguments are all the large model's.
  static absl::StatusOr<std::unique_ptr<ModelDrafter>> Load(const EngineOptions& options,
                                                            int vocab_size,
                                                            const DecoderLimits& limits);

  void Propose(std::span<Draft> drafts) override;

  size_t weight_bytes() const { return model_.decoder->weight_bytes(); }
  size_t gpu_bytes() const {
    return model_.backend->device().is_host ? 0 : model_.memory().used_bytes;
  }

 private:
  explicit ModelDrafter(LoadedModel model);

  const LoadedModel model_;
  Scheduler scheduler_;
};

}  // namespace baton
