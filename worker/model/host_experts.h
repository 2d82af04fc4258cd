// Runs some of each layer's experts on the CPU, in step with a GPU's stream.
//
// Called by the thread that drives the GPU's back end. Its calls only enqueue there, so they can be
// captured. The CPU's back end is then driven by the thread that serves host calls, and by no
// other.
#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <utility>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/mixture_ops.h"
#include "worker/model/model_spec.h"

namespace baton {

// A step's routes in one piece of memory, so that one copy moves them.
size_t PackedRoutesBytes(int num_tokens, int top_k);
Routes PackedRoutes(void* memory, int num_tokens, int top_k);

class HostExperts {
 public:
  // The references must outlive it, and it must outlive the work that it has enqueued.
  HostExperts(const ModelSpec& spec, Backend& device, Backend& host)
      : spec_(spec), device_(device), host_(host) {}

  absl::Status Allocate(int max_num_tokens);
  // As in MixtureOps.
  absl::Status Reserve(const ExpertWeights& experts);

  // While it is paused, jobs compute nothing.
  void set_paused(bool paused) { paused_ = paused; }

  // MixtureOps::Experts in two halves. The first hands the CPU its job: all but the weights are on
  // the device, and the routes are packed. The second holds the stream until that is done, and
  // copies the result to `out`.
  void Start(const ExpertsArgs& args);
  void Finish(const Matrix& out);

 private:
  struct Job {
    HostExperts* owner = nullptr;
    ExpertWeights experts;
    int num_tokens = 0;
    bool add_to_out = false;
    bool has_shared_weights = false;
  };

  // A host call's function; it takes a Job.
  static void Compute(void* argument);

  Matrix Rows(const Buffer& buffer, DType dtype, int num_tokens) const {
    return {buffer.get(), dtype, num_tokens, spec_.hidden_size};
  }

  const ModelSpec& spec_;
  Backend& device_;
  Backend& host_;
  DType device_dtype_ = DType::kF32;

  // By layer and number of tokens. Graphs refer to them, so none is ever changed or removed.
  std::map<std::pair<const void*, int>, Job> jobs_;
  std::atomic<bool> paused_ = false;

  // The stream's order keeps one job at a time in these. The first four are pinned.
  Buffer in_;
  Buffer out_;
  Buffer routes_;
  Buffer shared_weights_;
  Buffer float_in_;
  Buffer float_out_;
};

}  // namespace baton
