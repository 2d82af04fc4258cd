// Says what a worker's KV blocks mean, so that it shares them only with its like. Safe from any
// thread.
#pragma once

#include <string>

#include "baton/v1/worker.pb.h"
#include "kernels/tensor.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/model/model_spec.h"

namespace baton {

// The model's digest covers what config.json means, however it is spelled, and samples of every
// tensor and its encoding; not the model's name or path. `spec` is the whole model's, so nothing
// here depends on how many ranks share it.
std::string ModelDigest(const ModelSpec& spec, const Checkpoint& checkpoint);

v1::KvIdentity MakeKvIdentity(const ModelSpec& spec, const Checkpoint& checkpoint, DType kv_dtype);

}  // namespace baton
