#include "router/text/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace baton {

StopStrings::StopStrings(std::vector<std::string> stops) {
  for (std::string& stop : stops) {
    if (stop.empty()) continue;
    Pattern& pattern = patterns_.emplace_back(std::move(stop));
    pattern.borders.resize(pattern.text.size() + 1);
    for (size_t size = 2; size <= pattern.text.size(); ++size) {
      pattern.borders[size] = pattern.Advance(pattern.borders[size - 1], pattern.text[size - 1]);
    }
  }
}

uint32_t StopStrings::Pattern::Advance(uint32_t progress, char byte) const {
  while (progress > 0 && text[progress] != byte) progress = borders[progress];
  return text[progress] == byte ? progress + 1 : 0;
}

StopMatcher::StopMatcher(std::shared_ptr<const StopStrings> stops, bool include_stop)
    : stops_(std::move(stops)), include_stop_(include_stop), progress_(stops_->patterns_.size()) {}

std::string StopMatcher::Push(std::string_view text) {
  if (matched_.has_value()) return "";
  size_t taken = 0;
  while (taken < text.size() && !matched_.has_value()) Advance(text[taken++]);
  text = text.substr(0, taken);
  if (include_stop_) return std::string(text);

  // All of the old tail and the new text goes out, but for the new tail or the match.
  const std::string_view tail = matched_.has_value() ? *matched_ : LongestPartialMatch();
  const size_t size = withheld_.size() + text.size() - tail.size();
  std::string released(withheld_.substr(0, size));
  released += text.substr(0, size - released.size());
  withheld_ = matched_.has_value() ? std::string_view() : tail;
  return released;
}

std::string StopMatcher::Finish() {
  std::ranges::fill(progress_, 0);
  return std::string(std::exchange(withheld_, {}));
}

void StopMatcher::Advance(char byte) {
  for (size_t i = 0; i < progress_.size(); ++i) {
    const StopStrings::Pattern& pattern = stops_->patterns_[i];
    progress_[i] = pattern.Advance(progress_[i], byte);
    if (progress_[i] == pattern.text.size() && progress_[i] > matched_.value_or("").size()) {
      matched_ = pattern.text;
    }
  }
}

std::string_view StopMatcher::LongestPartialMatch() const {
  if (progress_.empty()) return {};
  const auto longest = std::ranges::max_element(progress_);
  return std::string_view(stops_->patterns_[longest - progress_.begin()].text).substr(0, *longest);
}

}  // namespace baton
