// How well a model predicts a text, measured as llama.cpp's tool measures it so that the figures
// compare. The tokens are cut into chunks that do not overlap, and a shorter rest is dropped. Each
// chunk starts with no context, and only the predictions made in its second half are scored.
//
// Drives the device from the calling thread.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "worker/engine/engine_options.h"

namespace baton {

// The shortest chunk in which a token is scored.
inline constexpr int kMinPerplexityContext = 3;

struct Perplexity {
  double value = 0;
  // Of `value`, if the tokens' losses were independent.
  double standard_error = 0;
  int64_t num_scored_tokens = 0;
  int num_chunks = 0;
};

struct PerplexityOptions {
  // Tokens in a chunk.
  int context = 0;
  // Takes the place of each chunk's first token.
  std::optional<int32_t> bos_token;
  // Hears the result so far, after each chunk.
  std::function<void(const Perplexity&)> on_chunk;
};

// Loads the model on one device. Of `engine`, what sizes a server is not read. `tokens` hold at
// least one chunk.
absl::StatusOr<Perplexity> MeasurePerplexity(EngineOptions engine, std::span<const int32_t> tokens,
                                             const PerplexityOptions& options);

}  // namespace baton
