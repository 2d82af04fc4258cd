// Turns a router's Submit or Fetch into the scheduler's terms. Routers check requests too, but
// kernels use these numbers as indices, so the worker trusts none of them. Safe from any thread.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "proto/block_hash.h"
#include "worker/scheduler/sequence.h"

namespace baton {

// What a Submit is checked and hashed against.
struct ServedModel {
  v1::KvIdentity identity;
  int vocab_size = 0;
  int max_model_len = 0;
};

// Fails with INVALID_ARGUMENT, naming the field. max_tokens is cut to what the context leaves.
absl::StatusOr<SequenceRequest> ParseSubmit(const v1::Submit& submit, const ServedModel& model);

// The hashes of the whole blocks that it asks for. Fails with INVALID_ARGUMENT, or with
// FAILED_PRECONDITION if the peer's blocks are of another kind; either names the field.
absl::StatusOr<std::vector<BlockHash>> ParseFetch(const v1::Fetch& fetch, const ServedModel& model);

v1::SequenceError ToSequenceError(const absl::Status& status);

}  // namespace baton
