// What a router must know about a model, read from its folder or GGUF file without touching the
// weights. Safe from any thread.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "baton/v1/worker.pb.h"

namespace baton {

// What the operator and the worker decide, rather than the files.
struct ModelCardOverrides {
  std::string name;
  // The context that the worker serves, after --max-model-len and the size of its cache.
  int max_model_len = 0;
  // The text of a template, not a path. Empty keeps the model's own.
  std::string chat_template;
  // From the model's spec, since config.json may leave it to the family's default.
  int vocab_size = 0;
};

// The tokenizer's files and the chat template. A folder needs no file at all.
absl::StatusOr<v1::TextAssets> ReadTextAssets(const std::filesystem::path& model);

// The whole card. A folder needs config.json.
absl::StatusOr<v1::ModelCard> ReadModelCard(const std::filesystem::path& model,
                                            const ModelCardOverrides& overrides);

}  // namespace baton
