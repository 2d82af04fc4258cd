// The first stage of encoding: rewrites a text into the form that the vocabulary was trained on.
// Immutable and thread-safe.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "router/text/pattern.h"
#include "router/text/tokenizer_spec.h"

namespace baton {

// A stretch of the input, with what later stages must know of where its bytes came from.
struct Segment {
  // Valid UTF-8.
  std::string text;
  // Empty, or one byte per byte of `text`: non-zero where it comes from a plain range.
  std::string plain_mask;
  // Whether nothing of the input came before `text`.
  bool starts_input = false;
};

class Normalizer {
 public:
  static absl::StatusOr<Normalizer> Create(std::span<const normalize::Step> steps);

  absl::Status Apply(Segment& segment) const;

 private:
  struct Stage {
    normalize::Step step;
    // For a Replace step.
    std::optional<Pattern> pattern;
  };

  std::vector<Stage> stages_;
};

}  // namespace baton
