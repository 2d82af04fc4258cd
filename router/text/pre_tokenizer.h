// Cuts normalized text into the words that BPE encodes one by one. Immutable and thread-safe.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "router/text/pattern.h"
#include "router/text/tokenizer_spec.h"

namespace baton {

struct Words {
  std::string_view operator[](TextSpan span) const {
    return {text.data() + span.begin, span.end - span.begin};
  }

  std::string text;
  // Into `text`, in order. None is empty.
  std::vector<TextSpan> spans;
};

class PreTokenizer {
 public:
  static absl::StatusOr<PreTokenizer> Create(std::span<const pre_tokenize::Step> steps);

  // `text` is valid UTF-8. `starts_input` says that nothing of the input came before it.
  absl::StatusOr<Words> Split(std::string_view text, bool starts_input) const;

  // Whether the words are still to be written in the byte alphabet. A last MapBytes step is left to
  // Bpe, which knows most words by their bytes.
  bool leaves_bytes_unmapped() const { return leaves_bytes_unmapped_; }

 private:
  struct Stage {
    pre_tokenize::Step step;
    // For a Split step.
    std::optional<Pattern> pattern;
  };

  std::vector<Stage> stages_;
  bool leaves_bytes_unmapped_ = false;
};

}  // namespace baton
