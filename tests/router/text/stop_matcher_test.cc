#include "router/text/stop_matcher.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace baton {
namespace {

StopMatcher MakeMatcher(std::vector<std::string> stops, bool include_stop = false) {
  return {std::make_shared<const StopStrings>(std::move(stops)), include_stop};
}

TEST(StopMatcherTest, AStopThatSpansThreeTokensNeverLeaks) {
  StopMatcher matcher = MakeMatcher({"", "never", "STOP"});
  EXPECT_EQ(matcher.Push("go S"), "go ");
  EXPECT_EQ(matcher.Push("TO"), "");
  EXPECT_EQ(matcher.matched(), std::nullopt);
  EXPECT_EQ(matcher.Push("P and on"), "");
  EXPECT_EQ(matcher.matched(), "STOP");
  EXPECT_EQ(matcher.Push("more"), "");
  EXPECT_EQ(matcher.Finish(), "");
}

TEST(StopMatcherTest, ReleasesTheTailOnAMismatchOrAtTheEnd) {
  StopMatcher matcher = MakeMatcher({"éé!"});
  EXPECT_EQ(matcher.Push("éé"), "");
  EXPECT_EQ(matcher.Push("é"), "é");
  EXPECT_EQ(matcher.Push("è é"), "ééè ");
  EXPECT_EQ(matcher.Finish(), "é");
}

TEST(StopMatcherTest, ALongPartialMatchIsNotRescanned) {
  constexpr size_t kSize = 500'000;
  StopMatcher matcher = MakeMatcher({std::string(kSize, 'a') + "b"});
  size_t released = 0;
  for (size_t i = 0; i < 2 * kSize; ++i) released += matcher.Push("a").size();
  EXPECT_EQ(released, kSize);
}

struct Outcome {
  std::string released;
  std::optional<std::string_view> matched;
};

// What must have been sent once `text` has been seen, by brute force.
Outcome Expected(std::string_view text, const std::vector<std::string>& stops, bool include_stop) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      for (const std::string& stop : stops) {
        if (text.substr(begin, end - begin) != stop) continue;
        return {std::string(text.substr(0, include_stop ? end : begin)), stop};
      }
    }
  }
  for (size_t begin = 0; begin < text.size() && !include_stop; ++begin) {
    for (const std::string& stop : stops) {
      if (stop.starts_with(text.substr(begin))) return {std::string(text.substr(0, begin))};
    }
  }
  return {std::string(text)};
}

TEST(StopMatcherTest, AgreesWithBruteForceHoweverTheTextIsCut) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must replay.
  const auto random_text = [&](size_t min_size, size_t max_size) {
    std::string text(min_size + random() % (max_size - min_size + 1), 'a');
    for (char& letter : text) letter = "aab"[random() % 3];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    const bool include_stop = round % 4 == 0;
    std::vector<std::string> stops(round % 5);
    for (std::string& stop : stops) stop = random_text(2, 7);
    StopMatcher matcher = MakeMatcher(stops, include_stop);
    std::string text;
    std::string released;
    while (text.size() < 20) {
      const std::string chunk = random_text(0, 4);
      text += chunk;
      released += matcher.Push(chunk);
      const Outcome expected = Expected(text, stops, include_stop);
      ASSERT_EQ(released, expected.released) << "round " << round;
      ASSERT_EQ(matcher.matched(), expected.matched) << "round " << round;
    }
  }
}

}  // namespace
}  // namespace baton
