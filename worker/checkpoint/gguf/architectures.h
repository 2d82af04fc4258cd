// What each `general.architecture` of GGUF is in Hugging Face's terms. To add one, give it a row in
// the table of architectures.cc. Safe from any thread.
#pragma once

#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/checkpoint/config.h"

namespace baton {

// The tensors "NAME.weight" and, if it may have one, "NAME.bias", under both names.
struct GgufModule {
  std::string_view gguf;
  std::string_view hugging_face;
  bool may_have_bias = false;
  // The two rows that RoPE turns together lie side by side; see InterleavedRow.
  bool interleaved = false;
};

struct GgufArchitecture {
  // Also the model_type of config.json.
  std::string_view name;
  // RMS norms and RoPE, as opposed to layer norms and learned positions.
  bool is_llama_like = true;
  std::span<const GgufModule> modules;
  // What stands for "blk" in "blk.0.attn_norm", and the modules that follow it.
  std::string_view layers;
  std::span<const GgufModule> layer_modules;
};

// Refuses a file that is no model, such as an adapter, or one of another architecture.
absl::StatusOr<const GgufArchitecture*> FindGgufArchitecture(const Config& metadata);

}  // namespace baton
