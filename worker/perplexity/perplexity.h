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

// With another model's predictions of the same tokens.
struct Comparison {
  double reference_perplexity = 0;
  double kl_divergence = 0;  // The mean of divergence.h's.
  double kl_standard_error = 0;
  double top1_agreement = 0;  // The part of the tokens for which both find the same most likely.
};

struct Perplexity {
  double value = 0;
  // Of `value`, if the tokens' losses were independent.
  double standard_error = 0;
  int64_t num_scored_tokens = 0;
  int num_chunks = 0;
  std::optional<Comparison> comparison;
};

struct PerplexityOptions {
  // Tokens in a chunk.
  int context = 0;
  // Takes the place of each chunk's first token.
  std::optional<int32_t> bos_token;
  // A model with the same vocabulary, which is loaded beside the other.
  std::optional<EngineOptions> reference;
  // Hears the result so far, after each chunk.
  std::function<void(const Perplexity&)> on_chunk;
};

// Loads the model on one device. Of `engine`, what sizes a server is not read. `tokens` hold at
// least one chunk, and are in the vocabulary.
absl::StatusOr<Perplexity> MeasurePerplexity(const EngineOptions& engine,
                                             std::span<const int32_t> tokens,
                                             const PerplexityOptions& options);

}  // namespace baton
