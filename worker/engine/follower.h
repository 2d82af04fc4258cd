// A rank other than 0. It holds its share of the model and of the KV cache, runs the steps that
// rank 0 plans, and moves its share of the blocks that rank 0 hands off. It decides nothing.
//
// Its own thread drives the device, and sleeps when there is no work. Any thread may call it.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "worker/engine/engine_options.h"

namespace baton {

class Backend;
class RankGroup;

class Follower {
 public:
  // Returns once every rank is ready. A failure ends the group, which must outlive the follower.
  static absl::StatusOr<std::unique_ptr<Follower>> Create(const EngineOptions& options,
                                                          std::unique_ptr<Backend> backend,
                                                          RankGroup& group);
  // Waits until the group has ended.
  virtual ~Follower() = default;

  // Asks rank 0 to drain the worker.
  virtual void RequestDrain() = 0;
};

}  // namespace baton
