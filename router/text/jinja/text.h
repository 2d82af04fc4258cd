// The strings of a template: UTF-8 that remembers which of its bytes a client typed, however the
// template cuts and joins it. Also Python's view of characters. A const Text may be shared.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "router/text/jinja/budget.h"

namespace baton::jinja {

// Bytes [first, second).
using ByteRange = std::pair<size_t, size_t>;

enum class Origin { kTemplate, kTyped };

class Text {
 public:
  Text() = default;
  explicit Text(std::string bytes, Origin origin = Origin::kTemplate);

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  // In order, neither empty nor adjacent.
  const std::vector<ByteRange>& typed_ranges() const { return typed_; }
  Origin OriginAt(size_t offset) const;

 private:
  friend class TextBuilder;

  std::vector<ByteRange>::const_iterator FirstRangeEndingAfter(size_t offset) const;

  std::string bytes_;
  std::vector<ByteRange> typed_;
};

// Appends at the cost of a budget, and appends nothing once that has failed.
class TextBuilder {
 public:
  // `start` is paid for already.
  explicit TextBuilder(Budget& budget, Text start = {})
      : budget_(budget), text_(std::move(start)) {}

  void Append(std::string_view bytes, Origin origin = Origin::kTemplate);
  void Append(const Text& text) { Append(text, 0, text.size()); }
  void Append(const Text& text, size_t begin, size_t end);
  void AppendRepeated(const Text& text, int64_t times);

  Budget& budget() { return budget_; }
  Text Finish() { return std::move(text_); }

 private:
  bool Admit(size_t bytes);
  void MarkTyped(size_t begin, size_t end);

  Budget& budget_;
  Text text_;
};

Text Substring(const Text& text, size_t begin, size_t end, Budget& budget);

struct Character {
  // U+FFFD for a byte that is not UTF-8.
  char32_t code = 0;
  size_t size = 0;
};

// The character that starts at `offset`, and the one that ends there. It must exist.
Character CharacterAt(std::string_view text, size_t offset);
Character CharacterBefore(std::string_view text, size_t offset);
std::string EncodeCharacter(char32_t code);
int64_t CountCharacters(std::string_view text);
// The offset of character number `index`, or the size if there are too few.
size_t OffsetOfCharacter(std::string_view text, int64_t index);

// As std::string_view::find, but in linear time whatever the needle.
size_t Find(std::string_view text, std::string_view needle, size_t from = 0);

// As the methods of Python's str classify a character.
bool IsSpace(char32_t code);
bool IsAlpha(char32_t code);
bool IsDigit(char32_t code);
bool IsLower(char32_t code);
bool IsUpper(char32_t code);
bool IsPrintable(char32_t code);

// The offset after the white space that starts at `offset`, and before that which ends there.
size_t SkipSpace(std::string_view text, size_t offset);
size_t SkipSpaceBackward(std::string_view text, size_t offset);

// The lines of `text` as str.splitlines finds them.
std::vector<ByteRange> FindLines(std::string_view text, bool keep_ends, Budget& budget);

enum class Case {
  kLower,
  kUpper,
  kCapitalized,
  // str.title: a word starts after any character that has no case.
  kTitle,
  // Jinja's title filter: a word starts after a space, a hyphen or an opening bracket.
  kHeadline,
};

Text ChangeCase(const Text& text, Case target, Budget& budget);

}  // namespace baton::jinja
