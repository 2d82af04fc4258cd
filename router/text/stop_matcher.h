// Finds stop strings in streamed text, in time linear in the text. StopStrings is immutable and
// shared by the choices of a request; a StopMatcher serves one choice, from one thread at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace baton {

// The stop strings of a request, compiled. Takes five bytes per byte of stop string.
class StopStrings {
 public:
  // The strings are UTF-8. An empty one never matches.
  explicit StopStrings(std::vector<std::string> stops);

 private:
  friend class StopMatcher;

  struct Pattern {
    // How many first bytes of `text` end a stream after `byte`, if `progress` did before it.
    uint32_t Advance(uint32_t progress, char byte) const;

    std::string text;
    // Knuth-Morris-Pratt: element n is the longest proper prefix of text[0, n) that also ends it.
    std::vector<uint32_t> borders;
  };

  std::vector<Pattern> patterns_;
};

class StopMatcher {
 public:
  // With `include_stop`, the text ends after the stop string and nothing is ever withheld.
  StopMatcher(std::shared_ptr<const StopStrings> stops, bool include_stop);

  // Takes whole characters, and returns the text that can be sent now: all but a tail that could
  // still grow into a stop string. The first stop string to be complete ends the text (the longest,
  // if several end together), however the text was cut up. After that, returns nothing.
  std::string Push(std::string_view text);

  // The withheld tail, for a choice that ends in another way. Empty after a match.
  std::string Finish();

  // The stop string that ended the text, if one did. Lives as long as the StopStrings.
  std::optional<std::string_view> matched() const { return matched_; }

 private:
  // Feeds one byte to every pattern, and sets `matched_` if it completes one.
  void Advance(char byte);
  std::string_view LongestPartialMatch() const;

  std::shared_ptr<const StopStrings> stops_;
  bool include_stop_;
  // For each pattern, how many of its first bytes end the text so far.
  std::vector<uint32_t> progress_;
  // A prefix of one of the patterns, so that withholding copies nothing.
  std::string_view withheld_;
  std::optional<std::string_view> matched_;
};

}  // namespace baton
