// A set of Unicode code points. Plain data.
#pragma once

#include <initializer_list>
#include <vector>

namespace baton {

inline constexpr char32_t kLastCodePoint = 0x10FFFF;

class CharSet {
 public:
  // Both ends are included.
  struct Run {
    char32_t first = 0;
    char32_t last = 0;
  };

  CharSet() = default;
  CharSet(std::initializer_list<Run> runs);
  static CharSet Of(char32_t character) { return {{character, character}}; }
  static CharSet All() { return {{0, kLastCodePoint}}; }

  void Add(Run run);
  void Add(const CharSet& other);
  CharSet Complement() const;
  CharSet Without(const CharSet& other) const;

  bool empty() const { return runs_.empty(); }
  bool Contains(Run run) const;
  bool Contains(char32_t character) const { return Contains({character, character}); }
  bool HasAllBeyondAscii() const { return Contains({0x80, kLastCodePoint}); }
  // In order, with gaps between them.
  const std::vector<Run>& runs() const { return runs_; }

 private:
  std::vector<Run> runs_;
};

}  // namespace baton
