// What each `general.architecture` of GGUF is in Hugging Face's terms. To add one, give it a row in
// the table of architectures.cc. Safe from any thread.
#pragma once

#include <array>
#include <cstdint>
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
  // The file has only "NAME.bias", and the other name is that tensor's.
  bool is_bare_bias = false;
  // The file has all queries, then all keys and then all values. Hugging Face's tensor, and so an
  // adapter for it, has each head's three together.
  bool sorted_qkv = false;
};

// In a Hugging Face name, it stands for each expert's index. The file has them all in one tensor.
inline constexpr char kEachExpert = '*';

// Which of the metadata's keys an architecture has.
enum class GgufDialect : uint8_t { kGpt2, kGptNeoX, kLlama, kGemma, kPhi3, kQwenMoe, kDeepSeek };

struct GgufArchitecture {
  std::string_view name;
  // Of config.json. The metadata can still make a llama a mixtral, for one.
  std::string_view model_type;
  GgufDialect dialect = GgufDialect::kLlama;
  std::span<const GgufModule> modules;
  // What stands for "blk" in "blk.0.attn_norm", and the modules that follow it.
  std::string_view layers;
  std::array<std::span<const GgufModule>, 3> layer_modules;
};

// The further modules of a layer in any model that has experts.
std::span<const GgufModule> GgufExpertModules();

// Refuses a file that is no model, such as an adapter, or one of another architecture.
absl::StatusOr<const GgufArchitecture*> FindGgufArchitecture(const Config& metadata);

}  // namespace baton
