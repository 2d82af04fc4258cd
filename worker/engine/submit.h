// Turns a router's Submit into the scheduler's terms. Routers check requests too, but kernels use
// these numbers as indices, so the worker trusts none of them. Safe from any thread.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "kernels/tensor.h"
#include "worker/scheduler/sequence.h"

namespace baton {

// What a Submit is checked and hashed against.
struct ServedModel {
  std::string name;
  DType kv_dtype = DType::kF32;
  int vocab_size = 0;
  int max_model_len = 0;
};

// Fails with INVALID_ARGUMENT, naming the field. max_tokens is cut to what the context leaves.
absl::StatusOr<SequenceRequest> ParseSubmit(const v1::Submit& submit, const ServedModel& model);

}  // namespace baton
