// From a GGUF file's vocabulary and chat templates to the Hugging Face files that a router reads,
// so that no router knows of GGUF. Ids are those that llama.cpp gives. Safe from any thread.
#pragma once

#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"
#include "worker/checkpoint/config.h"
#include "worker/checkpoint/gguf/file.h"

namespace baton {

// tokenizer.json, which is empty if the file has no vocabulary, and tokenizer_config.json.
absl::StatusOr<v1::TextAssets> MakeGgufTextAssets(const GgufFile& file);

// generation_config.json: the end tokens, and the defaults of sampling.
absl::StatusOr<Config> MakeGgufGenerationConfig(const GgufFile& file);

}  // namespace baton
